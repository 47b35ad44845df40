"""Tensors on the host. Types that NumPy lacks (bf16 and FP8) are float32 there, holding the same values."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelctl.device import memory
from kernelctl.spec.dtypes import DType
from kernelctl.spec.problem import Layout

Array = NDArray[Any]


def decode(bits: Array, dtype: DType) -> Array:
    if dtype.name == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return _fp8_values(dtype.name)[bits] if dtype.name in ("e4m3", "e5m2") else bits


def encode(values: Array, dtype: DType) -> Array:
    """Rounds to the nearest value, ties to even. FP8 saturates."""
    if dtype.name == "bf16":
        bits = np.asarray(values, np.float32).view(np.uint32)
        return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    if dtype.name in ("e4m3", "e5m2"):
        finite = _fp8_values(dtype.name)[:128]
        finite = finite[np.isfinite(finite)].astype(np.float64)
        midpoints = (finite[1:] + finite[:-1]) / 2
        below, above = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
        code = np.where(below % 2 == 0, below, above)
        return np.where(np.isnan(values), 0x7F, code | np.signbit(values) << 7).astype(np.uint8)
    return np.asarray(values).astype(dtype.storage)


def strided(storage: Array, layout: Layout) -> Array:
    """The tensor within the flat array of its span."""
    strides = [stride * storage.itemsize for stride in layout.strides]
    return np.lib.stride_tricks.as_strided(storage, layout.shape, strides)


def download(address: int, layout: Layout) -> Array:
    return decode(strided(memory.download(address, layout.span, layout.dtype.storage), layout), layout.dtype)


def upload(address: int, layout: Layout, values: Array) -> None:
    storage = np.zeros(layout.span, layout.dtype.storage)
    strided(storage, layout)[...] = encode(values, layout.dtype)
    memory.upload(address, storage)


@cache
def _fp8_values(name: str) -> Array:
    codes = np.arange(256)
    if name == "e5m2":
        return (codes.astype(np.uint16) << 8).view(np.float16).astype(np.float32)
    exponent, mantissa = codes >> 3 & 15, codes & 7
    magnitude = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    return np.where(codes & 127 == 127, np.nan, np.where(codes & 128, -magnitude, magnitude)).astype(np.float32)
