"""These are the peers that `kernelctl bench` compares decode attention with."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from kernelctl.kernels.gemm.peers import on_stream

SCRATCH_BYTES = 32 << 20  # XQA splits requests only until each SM has a block, and a block's part is under 64 KiB


def xqa(
    kv: str, layout: str, paged: int, windowed: int, with_sinks: int, capped: int, with_lse: int, draft: str,
    beam_search: int, rope: str, kv_heads: int, page_size: int, q_scale: float, k_scale: float, v_scale: float,
    q: Any, k_cache: Any, v_cache: Any, page_table: Any, lengths: Any, out: Any, stream: int,
) -> Callable[[], None]:  # fmt: skip
    """Return a call of FlashInfer's XQA, with its own defaults for the split count and for dependent launch."""
    import flashinfer  # type: ignore[import-not-found]

    if not paged or kv == "i8":
        raise NotImplementedError("it is compared only on paged caches of 16-bit floats or FP8")
    if windowed or with_sinks or capped or with_lse or beam_search or draft != "none" or rope != "none":
        raise NotImplementedError("it is compared only with no window, sinks, soft cap, LSE, drafts, beams or RoPE")

    def bind(q: Any, k_cache: Any, v_cache: Any, page_table: Any, lengths: Any, out: Any) -> Callable[[], None]:
        # XQA has one scale for both caches, and ignores it unless they have 8 bits. So 16-bit values are scaled
        # beforehand, as a model would store them. Each input set has its own copy, which keeps L2 cold.
        kv_scale = v_scale if kv == "fp8" else 1.0
        values = v_cache if kv == "fp8" else v_cache * v_scale
        return partial(
            flashinfer.xqa,
            q[:, None],  # the axis of beams
            k_cache,
            values,
            page_table,
            lengths[:, None],
            out[:, None],
            *_workspace(q.device, len(q) * kv_heads),
            kv_heads,
            page_size,
            q_scale=float(q_scale * k_scale / kv_scale),
            kv_scale=float(kv_scale),
            kv_layout=layout.upper(),
        )

    call = on_stream(stream, bind, q, k_cache, v_cache, page_table, lengths, out)()
    return on_stream(stream, call)


@lru_cache(maxsize=1)
def _workspace(device: Any, counters: int) -> tuple[Any, Any]:
    """Return the scratch memory and semaphores that all input sets share. A launch leaves the semaphores at zero."""
    import torch

    scratch = torch.zeros(SCRATCH_BYTES, dtype=torch.uint8, device=device)
    return scratch, torch.zeros(counters, dtype=torch.int32, device=device).view(torch.uint32)
