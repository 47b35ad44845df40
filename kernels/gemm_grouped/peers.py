"""These are the peers that `kernelctl bench` compares the grouped GEMM with."""

from collections.abc import Callable
from typing import Any

from kernelctl.kernels.torch_peers import on_stream


def cublaslt_per_group(
    layout: str, groups: int, m: int, a: Any, a_scales: Any, masked_a: Any, masked_a_scales: Any, b: Any, b_scales: Any,
    d: Any, masked_d: Any, stream: int,
) -> Callable[[], None]:  # fmt: skip
    """Return a callable that runs one cuBLASLt GEMM for each group.

    It knows the benchmark's equal row counts on the host, so its job is easier than the kernel's.
    """
    import torch

    external = torch.cuda.ExternalStream(stream)
    with torch.cuda.stream(external):
        tensors = (masked_a, masked_a_scales, masked_d) if layout == "masked" else (a, a_scales, d)
        a, a_scales, d, b, b_scales = (t and torch.from_dlpack(t) for t in (*tensors, b, b_scales))
        group_stride = -(-m // 128) * 128 if layout == "contiguous" else m
        spans = [
            (g, slice(m)) if layout == "masked" else slice(g * group_stride, g * group_stride + m)
            for g in range(groups)
        ]
        operands = [(a[span], b[g].t()) for g, span in enumerate(spans)]
        outputs = [d[span] for span in spans]
        scaled = b_scales is not None
        scales = [(a_scales[span].t().contiguous().t(), b_scales[g].t()) for g, span in enumerate(spans) if scaled]

    def run() -> None:
        with torch.cuda.stream(external):
            for g, out in enumerate(outputs):
                if scaled:
                    torch._scaled_mm(*operands[g], *scales[g], out_dtype=torch.bfloat16, out=out)
                else:
                    torch.mm(*operands[g], out=out)

    return run


def deepgemm(
    layout: str, dtype: str, m: int, a: Any, a_scales: Any, masked_a: Any, masked_a_scales: Any, b: Any, b_scales: Any,
    row_groups: Any, counts: Any, d: Any, masked_d: Any, stream: int, pdl: bool = True,
) -> Callable[[], None]:  # fmt: skip
    """Return a call of DeepGEMM's grouped FP8 GEMM, in the contiguous or the masked layout."""
    import deep_gemm  # type: ignore[import-not-found]

    if layout == "offsets" or dtype != "e4m3":
        raise NotImplementedError("it is compared only in FP8, in the contiguous and masked layouts")

    def run(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any, grouping: Any) -> None:
        deep_gemm.set_pdl(pdl)
        if layout == "masked":
            deep_gemm.m_grouped_fp8_gemm_nt_masked((a, a_scales), (b, b_scales), d, grouping, m)
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous((a, a_scales), (b, b_scales), d, grouping)

    return on_stream(
        stream, run, a or masked_a, a_scales or masked_a_scales, b, b_scales, d or masked_d, row_groups or counts
    )
