"""This module maps the arguments of `ops.gemm_w8a8` to its kernel's."""

from typing import Any

from kernelctl.errors import InputError
from kernelctl.kernels.epilogue.call import run_product, uses
from kernelctl.kernels.quantize_w8a8.op import row_values, type_named
from kernelctl.runtime.built_in_call import call_built_in
from kernelctl.runtime.interop import first_row, tensor_info
from kernelctl.spec.tensor_info import dtype_name

_OUTPUT_TYPES = ("bf16", "f16")


def gemm_w8a8(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    b_sums: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    epilogue: str | None = None,
    stream: Any = None,
    workspace: Any = None,
    sms: int | None = None,
    **inputs: Any,
) -> Any:
    """Return `a @ b.T + bias`, where each operand is a pair of int8 or e4m3 values and float32 scales.

    The values of `a` are [M, K] and those of `b` are [N, K]. Each has one scale, or one for each row.
    An int8 `a` may have int32 zero points as a third member. `b_sums` is then the int32 sum of each row of `b`.
    `out_dtype` is bf16 or fp16. By default it is the type of `out` or of `bias`, and otherwise bf16.
    `epilogue` is as for `gemm`. Its `acc` is scaled and includes the bias, unless the text uses `bias` itself.
    """
    if not isinstance(a, (tuple, list)) or len(a) not in (2, 3):
        raise InputError("gemm_w8a8: a must be (values, scales) or (values, scales, zero points)")
    if not isinstance(b, (tuple, list)) or len(b) != 2:
        raise InputError("gemm_w8a8: b must be (values, scales); weights cannot have zero points")
    zeros = a[2] if len(a) == 3 else None
    if zeros is not None and b_sums is None:
        raise InputError("gemm_w8a8: a has zero points, so pass b_sums, the int32 sum of each row of b's values")
    arguments = {"a": a[0], "b": b[0], "zero_points": int(zeros is not None)}
    arguments["a_scales"], arguments["per_token"] = row_values("gemm_w8a8: a's scales", a[1])
    arguments["b_scales"], arguments["per_channel"] = row_values("gemm_w8a8: b's scales", b[1])
    if zeros is not None:
        if tuple(tensor_info("gemm_w8a8: b_sums", b_sums)[0][:-1]) == (1,):
            b_sums = first_row(b_sums)
        arguments.update(a_zeros=row_values("gemm_w8a8: a's zero points", zeros)[0], b_sums=b_sums)
    dtype = _output_type(out_dtype, out, bias)
    if epilogue is not None and bias is not None and uses(epilogue, "bias"):
        inputs["bias"], bias = bias, None
    arguments.update(dtype=dtype, bias=bias, biased=int(bias is not None))
    if epilogue is not None or inputs:
        shape = (*tensor_info("gemm_w8a8: a", a[0])[0][:1], *tensor_info("gemm_w8a8: b", b[0])[0][:1])
        return run_product("gemm_w8a8", arguments, (shape, dtype), epilogue, inputs, out, stream, workspace, sms)
    arguments["d"] = out
    return call_built_in("gemm_w8a8", None, arguments, stream, workspace, sms)


def _output_type(asked: Any, out: Any, bias: Any) -> str:
    if asked is not None:
        return type_named("gemm_w8a8: out_dtype", asked, _OUTPUT_TYPES)
    first = out[0] if isinstance(out, (tuple, list)) and out else out
    for name, tensor in (("out", first), ("bias", bias)):
        if tensor is not None and (dtype := dtype_name(tensor_info(f"gemm_w8a8: {name}", tensor)[2])) in _OUTPUT_TYPES:
            return dtype
    return _OUTPUT_TYPES[0]
