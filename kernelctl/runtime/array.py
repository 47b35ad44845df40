"""This module has the device array for callers whose library kernelctl cannot allocate from."""

import weakref
from contextlib import suppress
from typing import Any

from kernelctl.device import memory
from kernelctl.device.context import Context
from kernelctl.device.streams import LEGACY_STREAM, order_after
from kernelctl.errors import DriverError
from kernelctl.runtime import dlpack
from kernelctl.spec.problem import Layout


class DeviceArray:
    """A `DeviceArray` is a tensor on a GPU, which any library's `from_dlpack` takes, and so does another kernel."""

    def __init__(self, context: Context, layout: Layout, stream: int, address: int | None = None) -> None:
        """Allocate the array, unless it is given the address of memory that something else owns."""
        self._context, self._layout, self._stream = context, layout, stream or LEGACY_STREAM
        if address is None:
            with context.entered():
                address = memory.allocate(layout.nbytes)
            weakref.finalize(self, _free, context, address).atexit = False
        self._address = address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> str:
        return self._layout.dtype.common_name

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        dtype = self._layout.dtype
        if dtype.is_float and "u" in dtype.storage:
            raise AttributeError(f"the CUDA array interface cannot describe {self.dtype}; use DLPack")
        strides = tuple(stride * dtype.size for stride in self._layout.strides)
        described = {"shape": self.shape, "strides": strides, "typestr": dtype.storage, "data": (self._address, False)}
        return {**described, "stream": self._stream, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._context.ordinal

    def __dlpack__(self, *, stream: int | None = None, **_: object) -> object:
        if stream != -1 and (stream or LEGACY_STREAM) != self._stream:
            with self._context.entered():
                order_after(stream or LEGACY_STREAM, self._stream)
        return dlpack.export(self._address, self._layout, self._context.ordinal, self)


def _free(context: Context, address: int) -> None:
    with suppress(DriverError), context.entered():  # the context may be gone already
        memory.free(address)
