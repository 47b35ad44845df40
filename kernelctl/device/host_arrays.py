"""This module copies tensors to and from NumPy. On the host, bf16 and FP8 are float32 arrays of the same values."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kernelctl.device import memory
from kernelctl.spec.dtypes import DType
from kernelctl.spec.problem import Layout

Array = NDArray[Any]

_NARROW_FLOATS: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def decode(bits: Array, dtype: DType) -> Array:
    """Return the values that a tensor's stored elements stand for."""
    narrow = _NARROW_FLOATS.get(dtype.name)
    return bits.view(narrow).astype(np.float32) if narrow else bits


def encode(values: Array, dtype: DType) -> Array:
    """Return values as a tensor stores them, rounded to the nearest with ties to even. FP8 saturates, as in CUDA."""
    values, narrow = np.asarray(values), _NARROW_FLOATS.get(dtype.name)
    if not narrow:
        return values.astype(dtype.storage)
    if dtype.size == 1:
        largest = np.float32(ml_dtypes.finfo(narrow).max)
        values = np.asarray(np.clip(values, -largest, largest))
    return values.astype(narrow).view(dtype.storage)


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
    strided(storage, layout)[...] = encode(values, layout.dtype)
    memory.upload(address, storage)
