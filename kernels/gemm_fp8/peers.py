"""These are the peers that `kernelctl bench` compares the FP8 GEMM with."""

from collections.abc import Callable
from typing import Any

from kernelctl.kernels.gemm.peers import on_stream


def cublaslt(a: Any, a_scales: Any, b: Any, b_scales: Any, stream: int) -> Callable[[], Any]:
    """Return a call of cuBLASLt's block-scaled FP8 GEMM, through torch."""
    import torch
    from torch.nn.functional import ScalingType, scaled_mm

    def run(a: Any, a_scales: Any, b: Any, b_scales: Any) -> Any:
        recipes = (a_scales, ScalingType.BlockWise1x128, b_scales.t(), ScalingType.BlockWise128x128)
        return scaled_mm(a, b.t(), *recipes, output_dtype=torch.bfloat16)

    return on_stream(stream, run, a, a_scales, b, b_scales)


def deepgemm(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any, stream: int) -> Callable[[], None]:
    """Return a call of DeepGEMM, compiled for this N and K."""
    import deep_gemm  # type: ignore[import-not-found]

    def run(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any) -> None:
        deep_gemm.fp8_gemm_nt((a, a_scales), (b, b_scales), d, compiled_dims="nk")

    return on_stream(stream, run, a, a_scales, b, b_scales, d)
