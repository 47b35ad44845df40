"""This module quantises a matrix by rounding to nearest, in NumPy, or in torch on the matrix's own device."""

import math
import sys
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import encode, rounded
from kernelctl.errors import InputError
from kernelctl.kernels.gemm_quant.packing import PanelLayout, problem_values
from kernelctl.kernels.gemm_quant.panels import BLOCK_ROWS, PANEL_COLUMNS, integer_panels, library_of, padded, take
from kernelctl.kernels.gemm_quant.weight import QuantizedWeight, gate_order
from kernelctl.kernels.weight_tensors import activation_type
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import round_up

# How many weights are held as float32 at a time: what fits a CPU's cache, or keeps a GPU busy.
_AT_ONCE_ON_CPU, _AT_ONCE_ON_GPU = 1 << 19, 1 << 25


def quantize_weight(
    matrix: Any,
    bits: int = 4,
    group: int = 128,
    *,
    symmetric: bool = True,
    bias: Any = None,
    dtype: Any = None,
    gated: bool = False,
) -> QuantizedWeight:
    """Return a matrix of shape [N, K] rounded to 4 or 8 bits, with a scale for each `group` of a row (-1: all).

    A NumPy array gives a weight on the host, and a torch tensor one on its device. `dtype` is that of the activations,
    and by default the matrix's. With `gated`, the first half of the rows is the gate of the second.
    """
    check_rounding(bits, group)
    if not is_float_array(matrix) or len(matrix.shape) != 2 or 0 in matrix.shape:
        raise InputError(f"quantize_weight: matrix must be floats [N, K] of NumPy or torch, not {describe(matrix)}")
    n, k = matrix.shape
    if bias is not None and not (
        is_float_array(bias) and library_of(bias) is library_of(matrix) and bias.shape == (n,)
    ):
        raise InputError(f"quantize_weight: bias must be floats [{n}] of the matrix's library, not {describe(bias)}")
    dtype = activation_type(matrix.dtype if dtype is None else dtype)
    layout = PanelLayout.of_one_width(bits, k, stored_group(group), not symmetric)
    data = rounded_panels(matrix, gate_order(n) if gated else None, bits, group, symmetric, dtype)
    problem = problem_values(n, k, dtype, layout) | ({"gated": 1} if gated else {})
    return QuantizedWeight(data, None, None if bias is None else stored_as(bias, dtype), problem)


def check_rounding(bits: Any, group: Any) -> None:
    """Refuse a width or a group that weights cannot be rounded to."""
    if type(bits) is not int or bits not in (4, 8):
        raise InputError(f"bits must be 4 or 8, not {bits!r}")
    if type(group) is not int or not (group == -1 or (0 < group <= 2**20 and group % 32 == 0)):
        raise InputError(f"group must be a multiple of 32, or -1 for a scale per channel, not {group!r}")


def stored_group(group: int) -> int:
    """Return how many rows share a stored scale, where this many share a value."""
    return BLOCK_ROWS if group == -1 else math.gcd(group, BLOCK_ROWS)


def rounded_panels(matrix: Any, order: Any, bits: int, group: int, symmetric: bool, dtype: str) -> Any:
    """Return the packed bytes of a matrix of shape [N, K], with its rows in `order` if there is one."""
    library, (n, k) = library_of(matrix), matrix.shape
    matrix = matrix if library is np else matrix.detach()
    rows = round_up(k, BLOCK_ROWS)
    size, panels = rows if group == -1 else min(group, rows), []
    of_stored = np.arange(0, rows, stored_group(group)) // size
    at_once = _AT_ONCE_ON_GPU if getattr(matrix, "is_cuda", False) else _AT_ONCE_ON_CPU
    for first in range(0, n, step := round_up(at_once // k + 1, PANEL_COLUMNS)):
        part = matrix[first : first + step] if order is None else take(matrix, order[first : first + step], 0)
        values = padded(library.asarray(part, dtype=library.float32), round_up(rows, size), 1)
        codes, scales, zeros = _round(values.reshape(len(values), -1, size), bits, symmetric, dtype)
        zeros = None if symmetric else take(zeros, of_stored, 1)
        panels.append(integer_panels(codes.reshape(len(values), -1)[:, :rows], bits, take(scales, of_stored, 1), zeros))
    return library.concatenate(panels, 0)


def stored_as(values: Any, dtype: str) -> Any:
    """Return floats as a weight holds them in this type."""
    if isinstance(values, np.ndarray):
        return encode(values, DTYPES[dtype])
    return values.detach().to(getattr(library_of(values), DTYPES[dtype].common_name))


def is_float_array(array: Any) -> bool:
    """Return whether this is a NumPy array or a torch tensor with values, of floats of 16 bits or more."""
    is_array = isinstance(array, (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray)))
    return is_array and "float" in str(array.dtype) and array.itemsize > 1 and not getattr(array, "is_meta", False)


def describe(array: Any) -> str:
    """Return an argument's type and shape, for an error."""
    return f"{array.dtype} {list(array.shape)}" if hasattr(array, "dtype") else f"a {type(array).__name__}"


def _round(groups: Any, bits: int, symmetric: bool, dtype: str) -> tuple[Any, Any, Any]:
    """Return the codes of float32 [N, groups, size], the scales in their type, and the zero points."""
    library, half = library_of(groups), 1 << (bits - 1)
    low, high = library.amin(groups, 2).clip(None, 0), library.amax(groups, 2).clip(0, None)
    span, count = (library.maximum(-low, high), half - 1) if symmetric else (high - low, 2 * half - 1)
    exact = span / library.full_like(span, count)  # on a GPU, torch would multiply by a number's rounded reciprocal
    with np.errstate(over="ignore"):
        scales = rounded(exact, DTYPES[dtype]) if library is np else stored_as(exact, dtype)
    steps = library.asarray(scales, dtype=library.float32)
    if not library.isfinite(steps).all():
        raise InputError(f"a weight is not finite, or is too large for {dtype}")
    steps = steps + (steps == 0)
    zeros = library.full_like(steps, half) if symmetric else (-low / steps).round().clip(0, 2 * half - 1)
    codes = groups / steps[:, :, None]
    library.round(codes, out=codes)
    codes += zeros[:, :, None]
    library.clip(codes, 0, 2 * half - 1, out=codes)
    return library.asarray(codes, dtype=library.uint8), scales, library.asarray(zeros, dtype=library.uint8)
