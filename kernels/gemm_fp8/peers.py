"""These are the peers that `kernelctl bench` compares the FP8 GEMM with."""

from collections.abc import Callable
from typing import Any

from kernelctl.kernels.gemm_quant.peers import humming_call
from kernelctl.kernels.torch_peers import on_stream, prepared, vllm_ops
from kernelctl.spec.expr.tree import round_up

SWAPPED_BELOW = 32  # FlashInfer swaps the operands for fewer rows than this


def cublaslt(a: Any, a_scales: Any, b: Any, b_scales: Any, stream: int) -> Callable[[], Any]:
    """Return a call of cuBLASLt's block-scaled FP8 GEMM, through torch."""
    import torch
    from torch.nn.functional import ScalingType, scaled_mm

    def run(a: Any, a_scales: Any, b: Any, b_scales: Any) -> Any:
        recipes = (a_scales, ScalingType.BlockWise1x128, b_scales.t(), ScalingType.BlockWise128x128)
        return scaled_mm(a, b.t(), *recipes, output_dtype=torch.bfloat16)

    return on_stream(stream, run, a, a_scales, b, b_scales)


def deepgemm(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any, stream: int, pdl: bool = True) -> Callable[[], None]:
    """Return a call of DeepGEMM, compiled for this N and K."""
    import deep_gemm  # type: ignore[import-not-found]

    def run(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any) -> None:
        deep_gemm.set_pdl(pdl)
        deep_gemm.fp8_gemm_nt((a, a_scales), (b, b_scales), d, compiled_dims="nk")

    return on_stream(stream, run, a, a_scales, b, b_scales, d)


def cutlass(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any, stream: int) -> Callable[[], None]:
    """Return a call of vLLM's block-scaled CUTLASS GEMM, which takes the scales of A with no padding."""
    ops = vllm_ops()

    def prepare(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any) -> Callable[[], None]:
        unpadded = a_scales.t().contiguous().t()
        return lambda: ops.cutlass_scaled_mm(d, a, b.t(), unpadded, b_scales.t(), None)

    return prepared(stream, prepare, a, a_scales, b, b_scales, d)


def humming(
    a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any, m: int, n: int, stream: int, pdl: bool = True
) -> Callable[[], None]:
    """Return a call of Humming, on weights that it has repacked."""
    import torch

    if n % 128:
        raise ValueError("this peer needs whole blocks of 128 x 128 weights")

    def prepare(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any) -> Callable[[], None]:
        padded = a_scales.new_zeros(a_scales.shape[1], round_up(m, 4))
        padded[:, :m] = a_scales.t()
        weight_format = {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128}
        tensors = {"weight": b.view(torch.int32), "weight_scale": b_scales}
        return humming_call(a, d, tensors, weight_format, pdl, padded)

    return prepared(stream, prepare, a, a_scales, b, b_scales, d)


def flashinfer_swapped(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any, m: int, stream: int) -> Callable[[], None]:
    """Return a call of FlashInfer's kernel for few rows, which is DeepGEMM with the operands swapped."""
    if m >= SWAPPED_BELOW:
        raise ValueError(f"this peer is for fewer than {SWAPPED_BELOW} rows")
    from flashinfer.gemm import fp8_blockscale_gemm_sm90  # type: ignore[import-not-found]

    def run(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any) -> None:
        fp8_blockscale_gemm_sm90(a, b, input_scale=a_scales, weight_scale=b_scales, out=d, backend="deepgemm")

    return on_stream(stream, run, a, a_scales, b, b_scales, d)
