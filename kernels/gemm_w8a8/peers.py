"""These are the peers that `kernelctl bench` compares the W8A8 GEMM with."""

from collections.abc import Callable
from typing import Any

from kernelctl.kernels.torch_peers import prepared, vllm_ops


def cutlass(
    a: Any, a_scales: Any, a_zeros: Any, b: Any, b_scales: Any, b_sums: Any, bias: Any, d: Any, stream: int
) -> Callable[[], None]:
    """Return a call of vLLM's CUTLASS GEMM, which takes a single zero point multiplied into the weights' sums."""
    ops = vllm_ops()

    def prepare(
        a: Any, a_scales: Any, zeros: Any, b: Any, b_scales: Any, sums: Any, bias: Any, d: Any
    ) -> Callable[[], None]:
        if zeros is None:
            return lambda: ops.cutlass_scaled_mm(d, a, b.t(), a_scales, b_scales, bias)
        if zeros.numel() == 1:
            sums, zeros = sums * zeros[0], None
        return lambda: ops.cutlass_scaled_mm_azp(d, a, b.t(), a_scales, b_scales, sums, zeros, bias)

    return prepared(stream, prepare, a, a_scales, a_zeros, b, b_scales, b_sums, bias, d)


def scaled_mm(
    a: Any, a_scales: Any, b: Any, b_scales: Any, bias: Any, d: Any, q_dtype: str, stream: int
) -> Callable[[], Any]:
    """Return a call of `torch._scaled_mm` as it is by default, which promotes its sums to fp32."""
    return _scaled_mm(False, q_dtype, stream, a, a_scales, b, b_scales, bias, d)


def scaled_mm_fast(
    a: Any, a_scales: Any, b: Any, b_scales: Any, bias: Any, d: Any, q_dtype: str, stream: int
) -> Callable[[], Any]:
    """Return a call of `torch._scaled_mm` that leaves its sums in the tensor cores, as vLLM's GEMM does."""
    return _scaled_mm(True, q_dtype, stream, a, a_scales, b, b_scales, bias, d)


def _scaled_mm(fast: bool, q_dtype: str, stream: int, *tensors: Any) -> Callable[[], Any]:
    import torch

    if q_dtype != "e4m3":
        raise ValueError("this peer has no int8")

    def prepare(a: Any, a_scales: Any, b: Any, b_scales: Any, bias: Any, d: Any) -> Callable[[], Any]:
        if a_scales.numel() > 1 or b_scales.numel() > 1:  # both operands must then have a scale for each row
            a_scales = a_scales.expand(len(a), 1).contiguous()
            b_scales = b_scales.expand(len(b), 1).contiguous().view(1, -1)
        return lambda: torch._scaled_mm(a, b.t(), a_scales, b_scales, bias, out_dtype=d.dtype, use_fast_accum=fast)

    return prepared(stream, prepare, *tensors)
