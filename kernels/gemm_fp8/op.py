"""This module maps the arguments of `ops.gemm_fp8` to its kernel's."""

from typing import Any

from kernelctl.errors import InputError
from kernelctl.kernels.epilogue.call import run_fused
from kernelctl.runtime.built_in_call import call_built_in


def gemm_fp8(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    epilogue: str | None = None,
    stream: Any = None,
    workspace: Any = None,
    sms: int | None = None,
    **inputs: Any,
) -> Any:
    """Return `a @ b.T` in bf16, where each operand is a pair of e4m3 values and float32 scales.

    `a` is ([M, K], [M, ceil(K / 128)]) and `b` is ([N, K], [ceil(N / 128), ceil(K / 128)]).
    Scales may have any strides. `out` is allocated if it is not given. `epilogue` is as for `gemm`.
    """
    (a, a_scales), (b, b_scales) = scaled_pair("gemm_fp8: a", a), scaled_pair("gemm_fp8: b", b)
    tensors = {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales}
    if epilogue is not None or inputs:
        return run_fused("gemm_fp8", tensors, epilogue, inputs, out, stream, workspace, sms)
    return call_built_in("gemm_fp8", None, {**tensors, "d": out}, stream, workspace, sms)


def scaled_pair(what: str, operand: Any) -> Any:
    """Return an operand that is a pair of values and scales, and refuse any other."""
    if not isinstance(operand, (tuple, list)) or len(operand) != 2:
        raise InputError(f"{what} must be a pair of (e4m3 values, float32 scales), not {type(operand).__name__}")
    return operand
