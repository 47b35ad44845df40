"""This module maps the arguments of `ops.quantize_w8a8` to its kernel's."""

import sys
from typing import Any

from kernelctl.errors import InputError
from kernelctl.pytorch.routing import constant_when_traced
from kernelctl.runtime.built_in_call import call_built_in
from kernelctl.runtime.interop import as_column, tensor_info
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.tensor_info import dtype_name


def quantize_w8a8(
    x: Any,
    dtype: Any,
    *,
    per_tensor: bool = False,
    symmetric: bool = True,
    scale: Any = None,
    zero_point: Any = None,
    out: Any = None,
    stream: Any = None,
    workspace: Any = None,
) -> Any:
    """Return a bf16, fp16 or fp32 matrix as the (values, scales) that `gemm_w8a8` takes. `dtype` is int8 or e4m3.

    Each row gets a scale that fits its values, or with `per_tensor` the matrix gets one. Unless `symmetric`, int8
    also gets zero points, as a third member. Given a `scale`, and perhaps a `zero_point`, it uses and returns those.
    `out` has the tensors to write: the whole result, or only the values if `scale` is given.
    """
    arguments = {"x": x, "q_dtype": type_named("quantize_w8a8: dtype", dtype, ("i8", "e4m3"))}
    if scale is None:
        if zero_point is not None:
            raise InputError("quantize_w8a8: a zero_point needs a scale; for computed ones, pass symmetric=False")
        names = ("q", "scales") if symmetric else ("q", "scales", "zeros")
        if out is not None:
            if not isinstance(out, (tuple, list)) or len(out) != len(names):
                raise InputError(f"quantize_w8a8: out must be {len(names)} tensors, as the result is")
            arguments.update(zip(names, out, strict=True))
        arguments.update(per_row=int(not per_tensor), zero_points=int(not symmetric))
        return call_built_in("quantize_w8a8", None, arguments, stream, workspace, None)

    if zero_point is None and not symmetric:
        raise InputError("quantize_w8a8: with a scale, symmetric=False needs a zero_point too")
    arguments["scale"], arguments["per_row"] = row_values("quantize_w8a8: scale", scale)
    if per_tensor and arguments["per_row"]:
        raise InputError("quantize_w8a8: per_tensor needs a scale of one element")
    if zero_point is not None:
        arguments.update(zero_point=row_values("quantize_w8a8: zero_point", zero_point)[0], zero_points=1)
    q = call_built_in("quantize_w8a8", None, {**arguments, "given": 1, "q": out}, stream, workspace, None)
    if getattr(x, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        scale = scale + x[:0].sum()  # adds 0; autograd cannot follow int8, and would drop x's gradient in silence
    return (q, scale) if zero_point is None else (q, scale, zero_point)


def row_values(what: str, tensor: Any) -> tuple[Any, int]:
    """Return one value, or one for each row of a matrix, as a column, and 0 if there is only one."""
    shape = tensor_info(what, tensor)[0]
    if len(shape) > 2 or (len(shape) == 2 and shape[1] != 1 and shape[0] != 1):
        raise InputError(f"{what} must be one value or one for each row, and cannot have shape {list(shape)}")
    if len(shape) == 2 and shape[1] == 1:
        return tensor, 0 if shape[0] == 1 else 1
    return as_column(tensor), 0 if len(shape) == 0 or shape[-1] == 1 else 1


def type_named(what: str, dtype: Any, choices: tuple[str, ...]) -> str:
    """Return kernelctl's name for an element type, which may be a library's own object and must be among `choices`."""
    if (name := _find_type(str(dtype))) not in choices:
        raise InputError(f"{what} must be {' or '.join(choices)}, not {dtype}")
    return name


@constant_when_traced
def _find_type(spelling: str) -> str:
    name = dtype_name(spelling)
    return DTYPES[name].name if name in DTYPES else name
