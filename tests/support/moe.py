"""This helper makes small expert layers, and computes them in float64, straight from the contract."""

import math

import numpy as np

from kernelctl import ops
from kernelctl.kernels.gemm_quant.packing import Layer, pack
from kernelctl.kernels.moe.experts import ExpertPacking
from kernelctl.kernels.moe.inputs import w1_scales
from kernelctl.spec.expr.tree import cdiv
from kernelctl.spec.manifest.reader import load_manifest
from support import rounded, to_device, to_host

MOE = load_manifest("moe")


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "swiglu_oai": lambda x: np.minimum(x, 7) * sigmoid(1.702 * np.minimum(x, 7)),
}


class SmallLayer:
    """A layer's tensors by the manifest's names, with their types, and what its weights stand for in `real`."""

    def __init__(self, rng, experts=5, hidden=272, width=144, weight_type="dense", dtype="bf16", **options):
        self.rng, self.dtype, self.tensors, self.real = rng, dtype, {}, {}
        self.problem = {"experts": experts, "hidden": hidden, "width": width, "weight_type": weight_type}
        self.problem |= {"dtype": dtype, "gate_order": "gate_first", "activation": "silu", **options}
        rows, order = np.arange(2 * width), self.problem["gate_order"]
        halves = {"gate_first": rows.reshape(2, -1), "up_first": rows.reshape(2, -1)[::-1], "none": rows[None, :width]}
        self.halves = halves.get(order, rows.reshape(-1, 2).T)
        for name, shape in (("w1", (self.halves.size, hidden)), ("w2", (hidden, width))):
            {"dense": self._dense, "fp8": self._fp8}.get(weight_type, self._packed)(name, (experts, *shape))
            if options.get("w1_biased"):
                self.tensors[f"{name}_bias"] = rounded(rng.normal(size=(experts, shape[0])), dtype), dtype

    def _dense(self, name, shape):
        self.real[name] = rounded(self.rng.normal(0, shape[2] ** -0.5, shape), self.dtype)
        self.tensors[name] = self.real[name], self.dtype

    def _fp8(self, name, shape):
        (experts, n, k), (down, across) = shape, (1, shape[2]) if self.problem.get("per_channel") else (128, 128)
        values = rounded(self.rng.normal(0, 64, shape), "e4m3")
        scales = w1_scales((experts, cdiv(n, down), cdiv(k, across)), self.rng, k).astype("f4")
        self.real[name] = values * scales.repeat(down, 1).repeat(across, 2)[:, :n, :k]
        self.tensors |= {f"fp8_{name}": (values, "e4m3"), f"{name}_scales": (scales, "f32")}

    def _packed(self, name, shape):
        (experts, n, k), bits, rng = shape, int(self.problem["weight_type"][3:]), self.rng
        groups = np.arange(k) // self.problem.get("group", 128)
        table = (experts, groups[-1] + 1, n)
        codes = rng.integers(1 << bits, size=(experts, k, n), dtype=np.uint8)
        scales = rounded(rng.uniform(1, 4, table) / (k**0.5 * 2**bits), self.dtype)
        zeros = (1 << (bits - 1)) + rng.integers(-2, 3, table) * self.problem.get("zeros", 0)
        self.real[name] = rounded((codes - zeros[:, groups]) * scales[:, groups], self.dtype).swapaxes(1, 2)
        columns = self.halves.T.ravel() if name == "w1" else np.arange(n)
        parts = (each[..., columns] for each in (codes, scales, zeros.astype("u1")))
        layers = (Layer(c, groups, np.arange(k), np.full(len(s), bits), s, z) for c, s, z in zip(*parts, strict=True))
        self.tensors[f"packed_{name}"] = np.stack([pack(each, self.dtype)[0] for each in layers]), "u8"

    def experts(self, put=to_device):
        problem = self.problem
        there = {name.removeprefix("packed_").removeprefix("fp8_"): put(*each) for name, each in self.tensors.items()}
        packing = (problem["weight_type"], problem["width"], problem.get("group", 128), bool(problem.get("zeros")))
        packing = ExpertPacking(*packing) if "packed_w1" in self.tensors else None
        return ops.Experts(**there, gate_order=problem["gate_order"], packing=packing, dtype=self.dtype)

    def tokens(self, m, top_k):
        """Return tokens, their ids and their weights."""
        ids = np.argsort(self.rng.random((m, self.problem["experts"])), axis=1)[:, :top_k]
        x = self.rng.normal(0, 4 if self.problem["activation"] == "swiglu_oai" else 1, (m, self.problem["hidden"]))
        return rounded(x, self.dtype), ids, rounded(self.rng.uniform(0.1, 1, (m, top_k)), "bf16")

    def run(self, x, ids, weights, id_type="i32", routing_type="f32", **options):
        options |= {name: self.problem[name] for name in ("activation", "weight_on_input") if name in self.problem}
        routing = to_device(ids, id_type), to_device(weights, routing_type)
        return to_host(ops.moe(to_device(x, self.dtype), self.experts(), *routing, **options))

    def expected(self, x, ids, weights):
        """Return the output, and each element's scale. An id that is out of range adds nothing."""
        name, on_input = self.problem["activation"], self.problem.get("weight_on_input")
        is_fp8, out, squares = self.problem["weight_type"] == "fp8", np.zeros_like(x), np.zeros_like(x)
        if is_fp8:
            step = 2 ** np.floor(np.log2(abs(x).max(axis=1, keepdims=True)) - 7)
            x = rounded(x / step, "e4m3") * step
        for expert, (w1, w2) in enumerate(zip(self.real["w1"], self.real["w2"], strict=True)):
            if len((found := np.nonzero(ids == expert))[0]):
                b1, b2 = (self.tensors[b][0][expert] if b in self.tensors else 0 for b in ("w1_bias", "w2_bias"))
                weight = weights[found][:, None]
                gate, *up = ((x[found[0]] @ w1.T + b1) * (weight if on_input else 1)).T[self.halves]
                up = 1 if not up else np.clip(up[0], -7, 7) + 1 if name == "swiglu_oai" else up[0]
                h = (ACTIVATIONS[name](gate) * up).T * (1 if on_input else weight)
                y = h @ w2.T + b2 * (1 if on_input else weight)
                np.add.at(out, found[0], y)
                np.add.at(squares, found[0], h**2 @ (w2**2).T + y**2 / (256 if is_fp8 else 1))
        return out, np.sqrt(squares)

    def wrong_tokens(self, got, want, scale):
        """Return the tokens that have an element outside the manifest's tolerance."""
        tolerance = MOE.tolerance["out"]
        bound = tolerance.relative(self.problem) * abs(want) + tolerance.of_scale(self.problem) * scale
        return np.flatnonzero(~np.all(abs(got - want) <= bound, axis=1)).tolist()
