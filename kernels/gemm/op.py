from typing import Any

from kernelctl.errors import InputError
from kernelctl.kernels.epilogue.call import run_fused
from kernelctl.runtime.interop import strides_of, tensor_info
from kernelctl.runtime.loading import built_in
from kernelctl.runtime.signature import dtype_name


def gemm(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    epilogue: str | None = None,
    tf32: bool = False,
    stream: Any = None,
    workspace: Any = None,
    sms: int | None = None,
    **inputs: Any,
) -> Any:
    """`a @ b.mT` with fp32 accumulation, for `a` of shape [M, K] and `b` of shape [N, K], both bf16, fp16 or fp32.

    Either may be a batch of matrices, and a view with any strides: pass `w.T` for a `w` of shape [K, N].
    `tf32` lets tensor cores take fp32 inputs, rounded to 11 bits. Returns `out`, which is allocated if it is not given.
    `epilogue` is an elementwise expression of the sums, `acc`, and of `inputs`: see docs/epilogues.md.
    """
    if getattr(a, "ndim", 2) == 3 and getattr(b, "ndim", 0) == 2 and (rows := _as_rows(a, out, inputs)):
        result = gemm(b=b, epilogue=epilogue, tf32=tf32, stream=stream, workspace=workspace, sms=sms, **rows)
        return _as_batch(result, out, a.shape[:2])
    operands = {"a": a, "b": b}
    if tf32:
        if dtype_name(tensor_info(a)[2]) != "f32":
            raise InputError(f"gemm: tf32 is for fp32 inputs, and a is {dtype_name(tensor_info(a)[2])}")
        operands["dtype"] = "tf32"
    if epilogue is not None or inputs:
        return run_fused("gemm", operands, epilogue, inputs, out, stream, workspace, sms)
    operands["d"] = out
    return built_in("gemm")._run(operands, stream, workspace, sms)


def _as_rows(a: Any, out: Any, inputs: dict[str, Any]) -> dict[str, Any] | None:
    """A batch that shares B is one tall product, with full tiles and its own tuning, if its rows are evenly spaced."""

    def folds(value: Any) -> bool:
        shape, strides = (form := tensor_info(value))[0], strides_of(form)
        is_batch = hasattr(value, "reshape") and len(shape) == 3 and shape[:2] == a.shape[:2] and 0 not in shape
        return is_batch and (1 in shape[:2] or strides[0] == shape[1] * strides[1])

    def folded(value: Any) -> Any:
        return None if value is None else value.reshape(a.shape[0] * a.shape[1], value.shape[2])

    outs = out if isinstance(out, tuple | list) else [out]
    by_row = {"a": a} | {name: each for name, each in inputs.items() if getattr(each, "ndim", 0) > 1}
    alike = all(isinstance(each, int | float) or hasattr(each, "ndim") for each in inputs.values())
    if not alike or not all(each is None or folds(each) for each in [*by_row.values(), *outs]):
        return None
    rows = inputs | {name: folded(each) for name, each in by_row.items()}
    return rows | {"out": [*map(folded, outs)] if outs is out else folded(out)}


def _as_batch(result: Any, out: Any, leading: tuple[int, int]) -> Any:
    if isinstance(result, tuple):
        return tuple(_as_batch(each, out and out[index], leading) for index, each in enumerate(result))
    given = out[0] if isinstance(out, tuple | list) else out
    return result.reshape(*leading, result.shape[1]) if given is None else given
