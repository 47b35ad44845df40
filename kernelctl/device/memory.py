"""This module allocates and copies device memory, in the current context."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelctl.device.driver import api, call


def allocate(size: int) -> int:
    """Return the address of new device memory. This is safe while a stream is being captured."""
    with _outside_capture():
        return int(call("cuMemAlloc", max(size, 1)))


def free(address: int) -> None:
    """Free device memory, once the GPU has finished its work. This is safe while a stream is being captured."""
    with _outside_capture():
        call("cuMemFree", address)


@contextmanager
def _outside_capture() -> Iterator[None]:
    """Tell the driver that this thread's calls are no part of any capture, which they would otherwise invalidate."""
    mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)


def free_bytes() -> int:
    """Return how much device memory is free."""
    return int(call("cuMemGetInfo")[0])


def upload(address: int, array: NDArray[Any]) -> None:
    """Copy an array to the device, after all earlier work. The copy is complete on return."""
    if array.size:
        dense = np.ascontiguousarray(array)
        call("cuCtxSynchronize")
        call("cuMemcpyHtoD", address, dense.ctypes.data, dense.nbytes)
        call("cuCtxSynchronize")


def download(address: int, count: int, dtype: str) -> NDArray[Any]:
    """Return a copy of device memory, after all earlier work."""
    array = np.empty(count, dtype)
    call("cuCtxSynchronize")
    if count:
        call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
    return array


def host_word() -> ctypes.c_uint32:
    """Return four bytes of host memory that kernels can read at the same address."""
    return ctypes.c_uint32.from_address(int(call("cuMemHostAlloc", 4, api().CU_MEMHOSTALLOC_DEVICEMAP)))
