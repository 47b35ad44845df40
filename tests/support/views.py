"""This module makes views of device arrays, and wraps them in one exchange protocol or the other."""

from dataclasses import replace

from kernelctl.runtime.array import DeviceArray
from support import TESTS

SCALE = TESTS / "kernels/scale"


class Interface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


class DLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def view(array, shape, strides, offset=0):
    """Return a view of an array, which it keeps alive. The strides and the offset are in elements."""
    layout = replace(array._layout, shape=shape, strides=strides)
    result = DeviceArray(array._context, layout, 0, array._address + offset * layout.dtype.size)
    result.base = array
    return result
