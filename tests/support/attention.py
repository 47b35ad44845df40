"""This helper makes seeded calls of ops.attention_decode, and computes their results in float64 NumPy."""

from dataclasses import dataclass, field, replace

import numpy as np

from kernelctl import ops
from kernelctl.device.context import context_for
from kernelctl.kernels.attention_decode.inputs import random_tree
from kernelctl.runtime.array import DeviceArray
from kernelctl.spec.manifest.reader import load_manifest
from support import rounded, to_device, to_host

ATTENTION = load_manifest("attention_decode")


@dataclass
class Step:
    """A `Step` is one decoding step. Its pages are shuffled, and all that no query may see is NaN or a bad index."""

    lengths: list[int]
    kv_heads: int = 2
    group: int = 4
    head_size: int = 128
    dtype: str = "bf16"
    kv: str = "bf16"
    layout: str = "nhd"
    page_size: int | None = 64  # None for a contiguous cache
    shared_pages: int = 0  # at the start of every request
    window: int | None = None
    sinks: bool = False
    soft_cap: float | None = None
    lse: bool = False
    q_tokens: int = 1
    tree: bool = False
    beams: int = 1
    rope: str | None = None
    scales: dict[str, float] = field(default_factory=lambda: {"q_scale": 0.875, "k_scale": 0.75, "v_scale": 1.25})
    seed: int = 0
    order: str | None = None  # K and V are side by side in one tensor, with its pages, tokens and heads in this order
    csr: bool = False
    ragged: bool = False  # requests have from 0 to `q_tokens` query tokens, and two more pad the batch
    per_tensor: str = ""  # which of q, k and v have their scale on the device
    per_head: str = ""  # and which have one there for each KV head
    both_scales: bool = False  # the host's scales apply too, as they can outside `ops`

    def __post_init__(self):
        rng, batch, heads = np.random.default_rng(self.seed), len(self.lengths), self.kv_heads * self.group
        self.slots = self.page_size or max(*self.lengths, 1) + 3
        max_pages = max(self.lengths) // self.slots + 1
        self.capacity = max_pages * self.slots
        self.table = rng.permutation(batch * max_pages).reshape(batch, -1) if self.page_size else np.c_[:batch]
        self.table[:, : self.shared_pages] = self.table[0, : self.shared_pages]
        self.sources = rng.integers(self.beams, size=(batch, self.capacity))
        for request, length in enumerate(self.lengths):
            self.sources[request, max(length - 1, 0)] = request % self.beams

        counts = (
            rng.permutation(np.linspace(self.q_tokens, 0, batch).round().astype(int))
            if self.ragged
            else [self.q_tokens] * batch
        )
        self.starts = np.r_[0, np.cumsum(counts)]
        size = 32 if self.kv == "i8" else 1
        self.q = rounded(
            rng.normal(0, 2.5 / size, (self.starts[-1] + 2 * self.ragged, heads, self.head_size)), self.dtype
        )
        self.k, self.v = np.full((2, batch * max_pages, self.slots, self.kv_heads, self.head_size), np.nan, "f4")
        used = np.zeros(self.k.shape[:2], bool)
        for request, length in enumerate(self.lengths):
            used[self.places(request, self.visible(request)[: -1 if self.rope and length else None])] = True
        for cache in (self.k, self.v):
            cache[used] = self.stored(size * rng.standard_normal(cache[used].shape, "f4"))
        self.k_new, self.v_new = rounded(rng.normal(0, size, (2, batch, self.kv_heads, self.head_size)), self.dtype)
        angles = np.outer(np.arange(self.capacity), 1e4 ** -np.linspace(0, 1, self.head_size // 2))
        self.angles = np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype("f4")
        self.sink_logits = rng.normal(3, 3, heads).astype("f4")
        masks = np.concatenate([random_tree(rng, self.q_tokens)[:count] for count in counts])
        self.masks = np.pad(masks, [(0, len(self.q) - len(masks)), (0, 0)])
        shapes = dict.fromkeys(self.per_tensor, ()) | dict.fromkeys(self.per_head, (self.kv_heads,))
        self.device_scales = {
            f"{name}_scale": rng.uniform(0.5, 1.5, shape).astype("f4") for name, shape in shapes.items()
        }

    @property
    def problem(self):
        sizes = {"batch": len(self.lengths), "length": self.capacity, "heads": self.kv_heads * self.group}
        given = {name: getattr(self, name) for name in ("kv_heads", "head_size", "dtype", "kv", "layout", "q_tokens")}
        flags = {"paged": self.page_size, "windowed": self.window, "with_sinks": self.sinks, "capped": self.soft_cap}
        flags |= {"with_lse": self.lse, "beam_search": self.beams > 1, "token_pages": self.page_size == 1}
        flags |= {"csr": self.csr, "ragged_q": self.ragged} | {f"with_{name}s": True for name in self.device_scales}
        sizes |= {"queries": len(self.q) * self.ragged, "side_by_side": int(bool(self.order))}
        draft = "tree" if self.tree else "causal" if self.q_tokens > 1 or self.ragged else "none"
        rest = {"draft": draft, "rope": self.rope or "none", "page_size": self.slots, "beams": self.beams}
        return sizes | given | {name: int(bool(on)) for name, on in flags.items()} | rest | {"window": self.window or 0}

    def stored(self, values):
        return np.clip(np.rint(values), -128, 127) if self.kv == "i8" else rounded(values, self.kv)

    def scale(self, name):
        """Return a scale for each KV head, as a column. One that is on the device takes the place of the host's."""
        host = np.float32(self.scales[name])
        if name in self.device_scales:
            host = self.device_scales[name] * (host if self.both_scales else 1)
        return np.broadcast_to(host, self.kv_heads)[:, None]

    def queries(self, request):
        """Return the places in `q` of a request's query tokens."""
        first, end = map(int, self.starts[request : request + 2])
        return range(first, end) if first >= 0 and end <= min(len(self.q), first + self.q_tokens) else range(0)

    def visible(self, request):
        length = self.lengths[request]
        return np.arange(max(length - len(self.queries(request)) + 1 - self.window, 0) if self.window else 0, length)

    def places(self, request, tokens):
        """Return the tokens' pages and slots. A page or a beam that does not exist gives the page after the last."""
        is_appended = (tokens == self.lengths[request] - 1) & bool(self.rope)
        beams = np.where(is_appended, request % self.beams, self.sources[request, tokens])
        pages = self.table[request - request % self.beams + beams % self.beams, tokens // self.slots]
        exists = (beams >= 0) & (beams < self.beams) & (pages >= 0) & (pages < len(self.k))
        return np.where(exists, pages, len(self.k)), tokens % self.slots

    def tensors(self):
        """Return the step's tensors on the device, under the operator's names."""
        table = np.where(np.isnan(self.k[self.table]).all(axis=(2, 3, 4)) & (not self.rope), -1, self.table)
        tensors = {"q": to_device(self.q, self.dtype)} | self.caches() | self.page_tensors(table)
        tensors |= {name: to_device(scale) for name, scale in self.device_scales.items()}
        optional = {
            "query_starts": (self.ragged, self.starts, "i32"),
            "sinks": (self.sinks, self.sink_logits, "f32"),
            "tree_mask": (self.tree, self.masks, "u32"),
            "beam_sources": (self.beams > 1, self.sources, "i32"),
            "k_new": (self.rope, self.k_new, self.dtype),
            "v_new": (self.rope, self.v_new, self.dtype),
            "rope_table": (self.rope, self.angles.reshape(self.capacity, -1), "f32"),
        }
        tensors |= {name: to_device(values, dtype) for name, (on, values, dtype) in optional.items() if on}
        tensors["out"] = to_device(np.full(self.q.shape, np.nan), self.dtype)
        return tensors | ({"lse": to_device(np.full(self.q.shape[:2], np.nan))} if self.lse else {})

    def caches(self):
        k, v = (np.nan_to_num(cache, nan=127) if self.kv == "i8" else cache for cache in (self.k, self.v))
        if not self.order:
            return {"k_cache": to_device(self.in_layout(k), self.kv), "v_cache": to_device(self.in_layout(v), self.kv)}
        both = np.concatenate([k, v], axis=3).transpose([*map("pth".index, self.order), 3])
        self.pool = to_device(both, self.kv)
        whole, axes = self.pool._layout, "pht" if self.layout == "hnd" else "pth"
        strides = (*(whole.strides[self.order.index(axis)] for axis in axes), 1)
        half = replace(whole, shape=self.in_layout(k).shape, strides=strides)
        starts = {"k_cache": self.pool._address, "v_cache": self.pool._address + self.head_size * whole.dtype.size}
        return {name: DeviceArray(context_for(), half, 0, start) for name, start in starts.items()}

    def page_arrays(self, table):
        """Return the lengths and the page table. A CSR table has an unused entry at each end."""
        lengths = np.array(self.lengths)
        if not self.csr:
            return {"lengths": lengths} | ({"page_table": table} if self.page_size else {})
        rows = [row[: -(-length // self.slots)] for row, length in zip(table, lengths, strict=True)]
        indptr, last = np.cumsum([1, *map(len, rows)]), (lengths - 1) % self.slots + 1
        return {"page_indptr": indptr, "page_indices": np.concatenate([[0], *rows, [0]]), "last_page_lengths": last}

    def page_tensors(self, table):
        return {name: to_device(values, "i32") for name, values in self.page_arrays(table).items()}

    def in_layout(self, cache):
        return cache.swapaxes(1, 2) if self.layout == "hnd" else cache

    def call(self, tensors, **more):
        options = {name: getattr(self, name) for name in ("layout", "window", "soft_cap", "q_tokens", "beams", "rope")}
        options |= {"typical_length": self.capacity} if self.csr else {}  # as a dense table implies
        return ops.attention_decode(**options | self.scales | tensors | more)

    def rotated(self, vectors, position):
        """Return vectors after RoPE, in f32 as in the kernel, since the result is rounded to 16 or 8 bits."""
        half = self.head_size // 2
        first, second = (np.s_[:half], np.s_[half:]) if self.rope == "neox" else (np.s_[::2], np.s_[1::2])
        (cos, sin), x, y = self.angles[position].T.astype("f8"), vectors[:, first], vectors[:, second]
        result = np.empty(vectors.shape, "f4")
        result[:, first], result[:, second] = x * cos - (y * sin).astype("f4"), y * cos + (x * sin).astype("f4")
        return result

    def expected(self, without=()):
        """Return the outputs, and the scale of each element of `out`. The tokens in `without` are left out."""
        q, (q_scale, k_scale, v_scale) = self.q.copy(), map(self.scale, ("q_scale", "k_scale", "v_scale"))
        k, v = (np.concatenate([cache, cache[:1]]) for cache in (self.k, self.v))
        for request, length in enumerate(self.lengths if self.rope else ()):
            if length:
                q[request] = rounded(self.rotated(q[request], length - 1), self.dtype)
                newest = self.places(request, length - 1)
                k[newest] = self.stored(self.rotated(self.k_new[request], length - 1) / k_scale)
                v[newest] = self.stored(self.v_new[request].astype("f4") / v_scale)
        k[-1] = v[-1] = 0  # the page that does not exist
        out, lse = np.zeros(q.shape), np.full(q.shape[:2], -np.inf)
        scale = np.full(q.shape, (self.dtype == "f16") * 2.0**-16)
        owners = {at: request for request in range(len(self.lengths)) for at in self.queries(request)}
        for at, request in owners.items():
            row, tokens = at - self.starts[request], np.setdiff1d(self.visible(request), without)
            column = tokens - (self.lengths[request] - len(self.queries(request)))
            in_tree = np.unpackbits(self.masks[at].view("u1"), bitorder="little")[np.maximum(column, 0)] == 1
            seen = (column < 0) | in_tree if self.tree else (column <= row) & (row - column < (self.window or np.inf))
            keys, values = (cache[self.places(request, tokens[seen])].astype("f8").swapaxes(0, 1) for cache in (k, v))
            logits = q[at].reshape(self.kv_heads, self.group, -1) @ keys.swapaxes(1, 2)
            logits *= (q_scale.astype("f8") * k_scale)[:, None] / np.sqrt(self.head_size)
            if self.soft_cap:
                logits = self.soft_cap * np.tanh(logits / self.soft_cap)
            sinks = self.sink_logits.reshape(self.kv_heads, -1, 1) if self.sinks else np.zeros((*logits.shape[:2], 0))
            with_sinks = np.concatenate([logits, sinks], axis=2)
            top = with_sinks.max(axis=2, keepdims=True, initial=-1e300)
            total = np.exp(with_sinks - top).sum(axis=2, keepdims=True)
            weights = np.exp(logits - top) / np.maximum(total, 1) * v_scale[:, None]
            squares = (weights**2 @ values**2).reshape(q[at].shape)
            out[at] = (weights @ values).reshape(q[at].shape)
            scale[at] += np.sqrt(squares + squares.mean(axis=1, keepdims=True) / 16)
            with np.errstate(divide="ignore"):
                lse[at] = (top + np.log(total)).ravel()
        caches = {"k_cache": self.in_layout(k[:-1]), "v_cache": self.in_layout(v[:-1])}
        return {"out": out, "scale": scale, "lse": lse} | caches

    def misses(self, name, got, want, scale):
        """Return the indices where the manifest's own bound is broken."""
        tolerance, scope = ATTENTION.tolerance[name], {"dtype": self.dtype, "kv": self.kv}
        with np.errstate(invalid="ignore"):
            near = abs(got - want) <= tolerance.relative(scope) * abs(want) + tolerance.of_scale(scope) * scale
        return np.argwhere(~((got == want) | (near & np.isfinite(want))))

    def check(self, tensors):
        """Check every element of every output."""
        expected = self.expected()
        for name, scale in (("out", expected["scale"]), ("lse", 1)):
            if name in tensors:
                got, want = to_host(tensors[name]), expected[name]
                wrong = [tuple(index) for index in self.misses(name, got, want, scale).tolist()]
                assert not wrong, f"{len(wrong)} wrong: {name}{wrong[0]} is {got[wrong[0]]}, not {want[wrong[0]]}"
        for name in ("k_cache", "v_cache"):
            want = np.nan_to_num(expected[name], nan=127) if self.kv == "i8" else expected[name]
            assert np.array_equal(to_host(tensors[name]), want, equal_nan=True), name

    def run_and_check(self, **more):
        tensors = self.tensors()
        self.call(tensors, **more)
        self.check(tensors)


def random_step(rng, seed):
    """Return a step with any supported combination of options. `rng` is a random.Random."""
    dtype, page_size = rng.choice(["bf16", "f16"]), rng.choice([16, 32, 64, 128, None])
    options = {"dtype": dtype, "kv": rng.choice([dtype, "fp8", "i8"]), "page_size": page_size, "seed": seed}
    options |= {"head_size": rng.choice([64, 128, 256]), "layout": rng.choice(["nhd", "hnd"])}
    options |= {"kv_heads": rng.choice([1, 2, 3, 4]), "group": rng.choice([1, 7, rng.randint(1, 32)])}
    options |= {"sinks": rng.random() < 0.5, "lse": rng.random() < 0.5, "soft_cap": rng.choice([None, 3.0])}
    if rng.random() < 0.35:
        options |= {"q_tokens": rng.randint(2, 6), "tree": rng.random() < 0.5}
    else:
        options |= {"beams": rng.choice([1, 1, 1, 3]), "rope": rng.choice([None, None, None, "neox", "gptj"])}
    if not options.get("tree") and rng.random() < 0.5:
        options["window"] = rng.choice([1, rng.randint(2, 400)])
    lengths = [0, 1, *(rng.choice([16, 64, 128, 256]) + d for d in (-1, 0, 1)), rng.randint(300, 1200)]
    rng.shuffle(lengths)
    beams = options.get("beams", 1)
    return Step([length for length in lengths for _ in range(beams)], **options)


def with_random_cache(rng, step):
    """Return the step with any head size, page size, order, page table and scales that its options allow."""
    options = {"head_size": 16 * rng.randint(1, 16), "order": rng.choice([None, "pth", "pht", "hpt"])}
    options |= {"page_size": rng.choice([1, 1, 16 * rng.randint(1, 20), 16 * rng.randint(1, 20), None])}
    options |= {"csr": bool(options["page_size"]) and step.beams == 1 and rng.random() < 0.5}
    options |= {"ragged": step.q_tokens > 1 and rng.random() < 0.7}
    return replace(step, **options, per_tensor=rng.choice(["", "q", "k"]), per_head=rng.choice(["", "v", "qkv"]))
