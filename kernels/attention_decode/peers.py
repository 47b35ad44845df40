"""These are the peers that `kernelctl bench` compares decode attention with."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from kernelctl.kernels.torch_peers import prepared

SCRATCH_BYTES = 256 << 20  # for the partial results of split requests
FA3_MAX_SPLITS = 32  # vLLM's limit under CUDA graphs


@dataclass
class _DecodePeer(ABC):
    """This is a call of a library's paged decode attention, on one set of inputs."""

    q: Any
    k_cache: Any
    v_cache: Any
    page_table: Any
    lengths: Any
    page_indptr: Any
    page_indices: Any
    last_page_lengths: Any
    out: Any
    stream: int
    batch: int
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    kv: str
    layout: str
    paged: int
    side_by_side: int
    windowed: int
    with_sinks: int
    capped: int
    with_lse: int
    beam_search: int
    with_q_scales: int
    with_k_scales: int
    with_v_scales: int
    draft: str
    rope: str
    q_scale: float
    k_scale: float
    v_scale: float

    def __post_init__(self) -> None:
        if not self.paged or self.kv == "i8":
            raise NotImplementedError("it is compared only on paged caches of 16-bit floats or FP8")
        options = (self.windowed, self.with_sinks, self.capped, self.with_lse, self.beam_search)
        if any(options) or self.draft != "none" or self.rope != "none":
            raise NotImplementedError("it is compared only with no window, sinks, soft cap, LSE, drafts, beams or RoPE")
        if self.with_q_scales or self.with_k_scales or self.with_v_scales:
            raise NotImplementedError("it is compared only with scales on the host")
        table = (self.page_table, self.lengths, self.page_indptr, self.page_indices, self.last_page_lengths)
        self._call = prepared(
            self.stream, self._prepare_any_table, self.q, self.k_cache, self.v_cache, self.out, *table
        )

    def __call__(self) -> None:
        self._call()

    def _prepare_any_table(
        self, q: Any, keys: Any, values: Any, out: Any, page_table: Any, lengths: Any, *csr: Any
    ) -> Callable[[], Any]:
        if page_table is None:
            page_table, lengths = dense_table(*csr, page_size=self.page_size)
        return self._prepare(q, keys, values, page_table, lengths, out)

    @abstractmethod
    def _prepare(self, q: Any, keys: Any, values: Any, page_table: Any, lengths: Any, out: Any) -> Callable[[], Any]:
        """Do what an engine does once for all layers of a step, and return the call to time."""

    @property
    def _softmax_scale(self) -> float:
        return float(self.q_scale * self.k_scale * self.head_size**-0.5)

    def _scaled(self, keys: Any, values: Any) -> Any:
        """Return the keys, and the values times `v_scale`, as a model stores them for a kernel with no such scale.

        Each set of inputs has its own copy, which keeps L2 cold.
        """
        import torch

        wide = values.half() if self.kv == "fp8" else values
        values = (wide * self.v_scale).to(values.dtype)
        return torch.cat([keys, values], -1).chunk(2, -1) if self.side_by_side else (keys, values)


@dataclass
class Xqa(_DecodePeer):
    """This is a call of FlashInfer's XQA, which chooses its own number of splits."""

    pdl: bool = True

    def __post_init__(self) -> None:
        if self.page_indptr is not None or self.page_size not in (16, 32, 64, 128):
            raise NotImplementedError("it is compared only on a dense table of pages of 16, 32, 64 or 128 tokens")
        super().__post_init__()

    def _prepare(self, q: Any, keys: Any, values: Any, page_table: Any, lengths: Any, out: Any) -> Callable[[], Any]:
        import torch
        from flashinfer import xqa  # type: ignore[import-not-found]

        # XQA has one scale for both caches, and ignores it unless they have 8 bits.
        kv_scale, (keys, values) = (
            (self.v_scale, (keys, values)) if self.kv == "fp8" else (1.0, self._scaled(keys, values))
        )
        scales = {"q_scale": float(self.q_scale * self.k_scale / kv_scale), "kv_scale": float(kv_scale)}
        q, lengths, out = q[:, None], lengths[:, None].view(torch.uint32), out[:, None]  # the axis of beams
        workspace = _scratch(q.device, "xqa"), _semaphores(q.device, self.batch * self.kv_heads)
        options = {"num_kv_heads": self.kv_heads, "page_size": self.page_size, "kv_layout": self.layout.upper()}
        return lambda: xqa(
            q, keys, values, page_table, lengths, out, *workspace, **options, **scales, enable_pdl=self.pdl
        )


@dataclass
class FlashInferDecode(_DecodePeer):
    """This is a call of FlashInfer's tensor-core decode. Its plan is made on the host, and is not timed."""

    pdl: bool = True

    def _prepare(self, q: Any, keys: Any, values: Any, page_table: Any, lengths: Any, out: Any) -> Callable[[], Any]:
        from flashinfer import BatchDecodeWithPagedKVCacheWrapper

        wrapper = BatchDecodeWithPagedKVCacheWrapper(
            _scratch(q.device, "decode"), self.layout.upper(), use_tensor_cores=True, backend="fa2"
        )
        sizes = (self.heads, self.kv_heads, self.head_size, self.page_size)
        types = {"q_data_type": q.dtype, "kv_data_type": keys.dtype}
        wrapper.plan(*page_lists(page_table, lengths, self.page_size), *sizes, **types, sm_scale=self._softmax_scale)
        keys, values = self._scaled(keys, values)  # its own `v_scale` would add a launch
        return lambda: wrapper.run(q, (keys, values), out=out, enable_pdl=self.pdl)


class FlashAttention3(_DecodePeer):
    """This is a call of vLLM's FlashAttention 3. Its schedule, and rounding the queries to FP8, are not timed."""

    def _prepare(self, q: Any, keys: Any, values: Any, page_table: Any, lengths: Any, out: Any) -> Callable[[], Any]:
        import torch

        import_module("vllm.vllm_flash_attn._vllm_fa3_C")
        ops, descales = torch.ops._vllm_fa3_C, dict.fromkeys(["q_descale", "k_descale", "v_descale"])
        if self.kv == "fp8":
            ones = q.new_ones(self.batch, self.kv_heads, dtype=torch.float32)
            q, descales = q.to(keys.dtype), {"q_descale": ones, "k_descale": ones, "v_descale": ones * self.v_scale}
        else:
            keys, values = self._scaled(keys, values)
        if self.layout == "hnd":
            keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        shared = {
            "cu_seqlens_q": torch.arange(self.batch + 1, dtype=torch.int32, device=q.device),
            "seqused_k": lengths,
            "max_seqlen_q": 1,
            "max_seqlen_k": page_table.shape[1] * self.page_size,
            "is_causal": True,
            "window_size_left": -1,
            "window_size_right": -1,
            "num_splits": FA3_MAX_SPLITS,
            "sm_margin": 0,
            **dict.fromkeys(["cu_seqlens_k", "cu_seqlens_k_new", "seqused_q", "leftpad_k", "pack_gqa"]),
        }
        schedule = ops.get_scheduler_metadata(
            batch_size=self.batch,
            num_heads=self.heads,
            num_heads_k=self.kv_heads,
            headdim=self.head_size,
            headdim_v=self.head_size,
            qkv_dtype=keys.dtype,
            page_size=self.page_size,
            max_seqlen_k_new=0,
            has_softcap=False,
            **shared,
        )
        unused = {
            **dict.fromkeys(["k_new", "v_new", "q_v", "kv_batch_idx", "s_aux", "cp_tot_seqused_k"]),
            **dict.fromkeys(["rotary_cos", "rotary_sin", "seqlens_rotary"]),
            **{"is_rotary_interleaved": True, "softcap": 0.0, "cp_world_size": 1, "cp_rank": 0},
        }
        own = {"page_table": page_table, "scheduler_metadata": schedule, "softmax_scale": self._softmax_scale}
        return lambda: ops.fwd(q, keys, values, out=out, **own, **descales, **shared, **unused)


def page_lists(page_table: Any, lengths: Any, page_size: int) -> tuple[Any, Any, Any]:
    """Return a page table as FlashInfer takes it: each request's offset, the pages in use, and each last one's fill."""
    import torch

    counts = (lengths + page_size - 1) // page_size
    in_use = torch.arange(page_table.shape[1], device=lengths.device) < counts[:, None]
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=counts.dtype)])
    return offsets, page_table[in_use], lengths - (counts - 1) * page_size


def dense_table(*csr: Any, page_size: int) -> tuple[Any, Any]:
    """Return the page table and the lengths that `page_lists` would make these three tensors from."""
    import torch

    offsets, pages, last_page_lengths = csr
    counts = offsets.diff()
    entries = offsets[:-1, None] + torch.arange(int(counts.max()), device=pages.device)
    return pages[entries.clamp(max=int(offsets[-1]) - 1)], ((counts - 1) * page_size + last_page_lengths).clamp(min=0)


@cache
def _scratch(device: Any, owner: str) -> Any:
    """Return the memory that all of one peer's sets of inputs share."""
    import torch

    return torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device=device)


@lru_cache(maxsize=1)
def _semaphores(device: Any, count: int) -> Any:
    """Return XQA's counters, which every launch leaves at zero."""
    import torch

    return torch.zeros(count, dtype=torch.int32, device=device).view(torch.uint32)
