"""This module allocates a call's outputs from the caller's own library, for the stream that writes them.

torch and CuPy hand a freed block straight to the next allocation on the same stream, while earlier work may still be
using it. Such a block is safe to write only on that stream.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

from kernelctl.device.context import Context
from kernelctl.device.streams import LEGACY_STREAM, PER_THREAD_STREAM, capture_id, order_after
from kernelctl.runtime.array import DeviceArray
from kernelctl.runtime.interop import is_cupy, is_torch, torch_stream_getter
from kernelctl.runtime.stream_resources import resources_for
from kernelctl.spec.problem import Layout

Allocator = Callable[[int], Any]  # from a stream to a new tensor


def allocator(tensors: Iterable[object], context: Context, layout: Layout) -> Allocator:
    """Return an allocator of torch's or else CuPy's tensors, if any of `tensors` is one, or else of `DeviceArray`s."""
    if any(map(is_torch, tensors)):
        return _torch_allocator(context, layout)
    return partial(_cupy_array if any(map(is_cupy, tensors)) else _device_array, context, layout)


def _torch_allocator(context: Context, layout: Layout) -> Allocator:
    torch, current_stream = sys.modules["torch"], torch_stream_getter()
    device, dtype = torch.device("cuda", context.ordinal), getattr(torch, layout.dtype.common_name)
    empty = partial(torch.empty_strided, layout.shape, layout.strides, dtype=dtype, device=device)

    def allocate(stream: int) -> Any:
        if stream == (current_stream(context.ordinal) or LEGACY_STREAM):
            return empty()
        is_default = stream in (LEGACY_STREAM, PER_THREAD_STREAM)
        owner = torch.cuda.default_stream(device) if is_default else torch.cuda.ExternalStream(stream, device)
        with torch.cuda.stream(owner):
            tensor = empty()
        with context.entered():
            if stream == PER_THREAD_STREAM:  # torch has no pool for each thread, so wait for the block's last user
                order_after(stream, LEGACY_STREAM)
            if capture_id(stream) is None:  # the caller is likely to read it on the current stream, and then free it
                tensor.record_stream(torch.cuda.current_stream(device))
        return tensor

    return allocate


def _cupy_array(context: Context, layout: Layout, stream: int) -> Any:
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(context.ordinal):
        owner = cupy.cuda.get_current_stream()
        if stream != (owner.ptr or LEGACY_STREAM):
            owner = _cupy_stream(cupy.cuda, stream)
        with owner:
            block = cupy.cuda.alloc(layout.nbytes)
        strides = tuple(stride * layout.dtype.size for stride in layout.strides)
        return cupy.ndarray(layout.shape, layout.dtype.common_name, block, strides)


def _cupy_stream(cuda: Any, stream: int) -> Any:
    if stream in (LEGACY_STREAM, PER_THREAD_STREAM):
        return cuda.Stream.null if stream == LEGACY_STREAM else cuda.Stream.ptds
    if not hasattr(cuda.Stream, "from_external"):  # CuPy 14 added it, and deprecated the other way
        return cuda.ExternalStream(stream)
    return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


def _device_array(context: Context, layout: Layout, stream: int) -> DeviceArray:
    array = DeviceArray(context, layout, stream)
    with context.entered():
        if capture_id(stream) is not None:  # replays write it, even if the caller drops it as a temporary
            resources_for(context, stream).outputs.append(array)
    return array
