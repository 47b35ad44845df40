"""This module copies tensors to and from NumPy. On the host, bf16 and FP8 are float32 arrays of the same values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelctl.device import memory
from kernelctl.spec.dtypes import DType
from kernelctl.spec.problem import Layout

Array = NDArray[Any]

_NARROW_FLOATS = {"bf16": "bfloat16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}  # their names in ml_dtypes
_LARGEST_FP8 = {"e4m3": np.float32(448), "e5m2": np.float32(57344)}


def decode(bits: Array, dtype: DType) -> Array:
    """Return the values that a tensor's stored elements stand for."""
    return bits.view(_narrow_float(dtype)).astype(np.float32) if dtype.name in _NARROW_FLOATS else bits


def encode(values: Array, dtype: DType) -> Array:
    """Return values as a tensor stores them, rounded to the nearest with ties to even. FP8 saturates, as in CUDA."""
    if dtype.name not in _NARROW_FLOATS:
        return np.asarray(values).astype(dtype.storage)
    if largest := _LARGEST_FP8.get(dtype.name):
        values = np.clip(values, -largest, largest)
    return np.asarray(values).astype(_narrow_float(dtype)).view(dtype.storage)


def rounded(values: Array, dtype: DType) -> Array:
    """Return values in the NumPy type that holds exactly a tensor's elements, which is ml_dtypes's for bf16 and FP8."""
    stored = encode(values, dtype)
    return stored.view(_narrow_float(dtype)) if dtype.name in _NARROW_FLOATS else stored


def strided(storage: Array, layout: Layout) -> Array:
    """Return a view of the tensor within the flat array of its span."""
    strides = [stride * storage.itemsize for stride in layout.strides]
    return np.lib.stride_tricks.as_strided(storage, layout.shape, strides)


def download(address: int, layout: Layout) -> Array:
    """Return the values of a tensor on the device."""
    return decode(strided(memory.download(address, layout.span, layout.dtype.storage), layout), layout.dtype)


def upload(address: int, layout: Layout, values: Array) -> None:
    """Write values to a tensor on the device, with zeros in any padding between its elements."""
    storage = np.zeros(layout.span, layout.dtype.storage)
    view, values = strided(storage, layout), np.asarray(values)
    is_as_stored = view.flags.c_contiguous and (values.shape, values.dtype) == (view.shape, view.dtype)
    if is_as_stored and layout.dtype.name not in _NARROW_FLOATS:
        storage = values  # copying gigabytes of packed weights would take longer than sending them
    else:
        view[...] = encode(values, layout.dtype)
    memory.upload(address, storage)


def _narrow_float(dtype: DType) -> Any:
    import ml_dtypes  # slow to import, and most processes never need it

    return getattr(ml_dtypes, _NARROW_FLOATS[dtype.name])
