"""These are the peers that `kernelctl bench` compares the FP8 GEMM with."""

from collections.abc import Callable
from typing import Any

from kernelctl.kernels.gemm_quant.peers import humming_call
from kernelctl.kernels.torch_peers import on_stream, prepared, vllm_ops
from kernelctl.spec.expr.tree import round_up

SWAPPED_BELOW = 32  # FlashInfer swaps the operands for fewer rows than this


def cublaslt(a: Any, a_scales: Any, b: Any, b_scales: Any, stream: int) -> Callable[[], Any]:
    """Return a call of cuBLASLt's block-scaled FP8 GEMM, through torch. Its rows and scales are padded to fours."""
    import torch
    from torch.nn.functional import ScalingType, scaled_mm

    def prepare(a: Any, a_scales: Any, b: Any, b_scales: Any) -> Callable[[], Any]:
        m = len(a)
        rows = _padded_to_fours(a.view(torch.uint8), 0).view(a.dtype) if m % 4 else a
        of_a, of_b = _padded_to_fours(a_scales.t(), 1).t(), _padded_to_fours(b_scales, 1).t()
        recipes = (of_a, ScalingType.BlockWise1x128, of_b, ScalingType.BlockWise128x128)
        return lambda: scaled_mm(rows, b.t(), *recipes, output_dtype=torch.bfloat16)[:m]

    return prepared(stream, prepare, a, a_scales, b, b_scales)


def _padded_to_fours(matrix: Any, axis: int) -> Any:
    """Return a dense copy of a matrix, with zeros that make its size along one axis a multiple of 4."""
    shape = list(matrix.shape)
    shape[axis] = round_up(shape[axis], 4)
    padded = matrix.new_zeros(shape)
    padded.narrow(axis, 0, matrix.shape[axis]).copy_(matrix)
    return padded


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
    a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any, n: int, stream: int, pdl: bool = True
) -> Callable[[], None]:
    """Return a call of Humming, on weights that it has repacked."""
    import torch

    if n % 128:
        raise ValueError("this peer needs whole blocks of 128 x 128 weights")

    def prepare(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any) -> Callable[[], None]:
        weight_format = {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128}
        tensors = {"weight": b.view(torch.int32), "weight_scale": b_scales}
        return humming_call(a, d, tensors, weight_format, pdl, _padded_to_fours(a_scales.t(), 1))

    return prepared(stream, prepare, a, a_scales, b, b_scales, d)


def flashinfer_swapped(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any, m: int, stream: int) -> Callable[[], None]:
    """Return a call of FlashInfer's kernel for few rows, which is DeepGEMM with the operands swapped."""
    if m >= SWAPPED_BELOW:
        raise ValueError(f"this peer is for fewer than {SWAPPED_BELOW} rows")
    from flashinfer.gemm import fp8_blockscale_gemm_sm90  # type: ignore[import-not-found]

    def run(a: Any, a_scales: Any, b: Any, b_scales: Any, d: Any) -> None:
        fp8_blockscale_gemm_sm90(a, b, input_scale=a_scales, weight_scale=b_scales, out=d, backend="deepgemm")

    return on_stream(stream, run, a, a_scales, b, b_scales, d)
