"""This module maps the arguments of `ops.gemm` to its kernel's."""

from typing import Any

from kernelctl.errors import InputError
from kernelctl.kernels.epilogue.call import run_fused
from kernelctl.runtime.built_in_call import call_built_in
from kernelctl.runtime.interop import is_cupy, is_torch, tensor_info
from kernelctl.spec.tensor_info import dtype_name, strides_of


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
    """Return `a @ b.mT`, summed in fp32, for `a` of shape [M, K] and `b` of shape [N, K], both bf16, fp16 or fp32.

    Either may be a batch of matrices, and a view with any strides: pass `w.T` for a `w` of shape [K, N].
    `tf32` lets tensor cores take fp32 inputs, rounded to 11 bits. `out` is allocated if it is not given.
    `epilogue` is an elementwise expression of the sums, `acc`, and of `inputs`: see docs/epilogues.md.
    A gated one, such as `gated_silu`, takes a `b` of shape [2 * I, K] with the gate's rows first, and gives [M, I].
    """
    if getattr(a, "ndim", 2) == 3 and getattr(b, "ndim", 0) == 2 and (rows := _as_rows(a, out, inputs)):
        result = gemm(b=b, epilogue=epilogue, tf32=tf32, stream=stream, workspace=workspace, sms=sms, **rows)
        return _as_batch(result, out, a.shape[:2])
    operands = {"a": a, "b": b}
    if tf32:
        if (dtype := dtype_name(tensor_info("gemm: a", a)[2])) != "f32":
            raise InputError(f"gemm: tf32 is for fp32 inputs, and a is {dtype}")
        operands["dtype"] = "tf32"
    if epilogue is not None or inputs:
        return run_fused("gemm", operands, epilogue, inputs, out, stream, workspace, sms)
    operands["d"] = out
    return call_built_in("gemm", None, operands, stream, workspace, sms)


def _as_rows(a: Any, out: Any, inputs: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments that run a batch with one B as one tall product, or None if its rows are unevenly spaced.

    The tall product has full tiles and its own tuning. Only torch's and CuPy's tensors reshape without a copy.
    """

    def folds(value: Any) -> bool:
        if not (is_torch(value) or is_cupy(value)) or value.ndim != 3:
            return False
        info = tensor_info("gemm: a tensor", value)
        (batch, m, n), strides = info[0], strides_of(info)
        if batch != a.shape[0] or m != a.shape[1] or batch == 0 or m == 0 or n == 0:
            return False
        return batch == 1 or m == 1 or strides[0] == m * strides[1]

    def folded(value: Any) -> Any:
        return None if value is None else value.reshape(a.shape[0] * a.shape[1], value.shape[2])

    has_several = isinstance(out, (tuple, list))
    outs = out if has_several else [out]
    tensors = {name: each for name, each in inputs.items() if not isinstance(each, (int, float))}
    by_row = {"a": a, **{name: each for name, each in tensors.items() if getattr(each, "ndim", 2) > 1}}
    if not all(each is None or folds(each) for each in [*by_row.values(), *outs]):
        return None
    rows = {name: folded(each) for name, each in by_row.items()}
    return {**inputs, **rows, "out": [folded(each) for each in outs] if has_several else folded(out)}


def _as_batch(result: Any, out: Any, leading: tuple[int, int]) -> Any:
    """Return the tall product's outputs in the batch's shape, or the caller's own tensors where it gave them."""
    if isinstance(result, tuple):
        return tuple(_as_batch(each, None if out is None else out[i], leading) for i, each in enumerate(result))
    given = out[0] if isinstance(out, (tuple, list)) else out
    return result.reshape(*leading, result.shape[1]) if given is None else given
