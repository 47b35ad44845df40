"""This module maps the arguments of the three grouped GEMMs to their kernel's.

In all three, `a` and `b` are both bf16 tensors, or both pairs of e4m3 values and scales as `gemm_fp8` takes them.
`b` has a matrix for each group: [G, N, K]. `expected_m`, the rows that a group has on average, only selects a config.
Each returns `out`, which is allocated if it is None.
"""

from typing import Any

from kernelctl.errors import InputError
from kernelctl.kernels.gemm_fp8.op import scaled_pair
from kernelctl.runtime.built_in_call import call_built_in


def gemm_grouped_contiguous(
    a: Any,
    b: Any,
    out: Any,
    row_groups: Any,
    expected_m: int | None = None,
    *,
    stream: Any = None,
    sms: int | None = None,
) -> Any:
    """Multiply each row of `a`, which is [M, K], by its group's matrix.

    The int32 `row_groups` has each row's group, or -1 for padding.
    Groups should start on multiples of 128 rows, or their first rows are slow. The output's padding is unspecified.
    """
    return _run("contiguous", "", a, b, out, {"row_groups": row_groups}, expected_m, stream, sms)


def gemm_grouped_masked(
    a: Any, b: Any, out: Any, counts: Any, expected_m: int, *, stream: Any = None, sms: int | None = None
) -> Any:
    """Multiply the first `counts[g]` rows of each `a[g]` by `b[g]`, for `a` of shape [G, M, K] and int32 counts.

    The counts are read on the device, so a captured graph follows them. Output rows past a count are unspecified.
    """
    return _run("masked", "masked_", a, b, out, {"counts": counts}, expected_m, stream, sms)


def gemm_grouped_offsets(
    a: Any, b: Any, out: Any, offsets: Any, expected_m: int | None = None, *, stream: Any = None, sms: int | None = None
) -> Any:
    """Multiply the rows of `a` from `offsets[g]` up to `offsets[g + 1]` by `b[g]`. `a` is [M, K], with no padding.

    The offsets are int32. Output rows in no group are left as they are.
    """
    return _run("offsets", "", a, b, out, {"offsets": offsets}, expected_m, stream, sms)


def _run(
    layout: str,
    prefix: str,
    a: Any,
    b: Any,
    out: Any,
    grouping: dict[str, Any],
    m: int | None,
    stream: Any,
    sms: int | None,
) -> Any:
    a_scales = b_scales = None
    if isinstance(a, (tuple, list)) or isinstance(b, (tuple, list)):
        (a, a_scales), (b, b_scales) = scaled_pair("gemm_grouped: a", a), scaled_pair("gemm_grouped: b", b)
    if m is None:
        try:
            groups = max(b.shape[0], 1)
            m = (a.shape[0] + groups - 1) // groups
        except (AttributeError, IndexError):
            raise InputError("gemm_grouped: give expected_m, since the shapes of a and b do not tell it") from None
    tensors = {f"{prefix}a": a, f"{prefix}a_scales": a_scales, "b": b, "b_scales": b_scales, f"{prefix}d": out}
    return call_built_in("gemm_grouped", None, {"layout": layout, "m": m, **tensors, **grouping}, stream, None, sms)
