"""Device memory in the current context."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelctl.device.driver import api, call

OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY"


def allocate(size: int) -> int:
    """Also while a stream is being captured, when the driver refuses to allocate unless told that it is safe."""
    mode = call("cuThreadExchangeStreamCaptureMode", api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        return int(call("cuMemAlloc", max(size, 1)))
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)


def free(address: int) -> None:
    call("cuMemFree", address)


def free_bytes() -> int:
    return int(call("cuMemGetInfo")[0])


def upload(address: int, array: NDArray[Any]) -> None:
    """Waits for all earlier work, and is complete on return."""
    if array.size:
        dense = np.ascontiguousarray(array)
        call("cuCtxSynchronize")
        call("cuMemcpyHtoD", address, dense.ctypes.data, dense.nbytes)
        call("cuCtxSynchronize")


def download(address: int, count: int, dtype: str) -> NDArray[Any]:
    """Waits for all earlier work."""
    array = np.empty(count, dtype)
    call("cuCtxSynchronize")
    if count:
        call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
    return array


def host_word() -> ctypes.c_uint32:
    """Four bytes of host memory that kernels can read at the same address."""
    return ctypes.c_uint32.from_address(int(call("cuMemHostAlloc", 4, api().CU_MEMHOSTALLOC_DEVICEMAP)))
