"""Reading the caller's tensors and streams, whichever library they come from, and allocating from that library."""

import math
import sys
from collections.abc import Callable
from typing import Any

from kernelctl.device.context import Context, device_of
from kernelctl.device.streams import LEGACY_STREAM, PER_THREAD_STREAM, capture_id
from kernelctl.errors import InputError
from kernelctl.runtime import dlpack
from kernelctl.runtime.array import DeviceArray
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.problem import Layout

# Shape; strides in elements, or None if dense; the library's element type; device ordinal, -1 on the host and None if
# unknown. Plain tuples, since every call builds one per tensor.
TensorInfo = tuple[tuple[int, ...], tuple[int, ...] | None, object, int | None]
# Address; form; the stream on which the data is ready, if the library names one.
View = tuple[int, TensorInfo, int | None]
Reader = Callable[[Any, int | None], View]

_BY_TYPESTR = {dtype.storage: dtype.common_name for dtype in DTYPES.values() if dtype.storage[1] == dtype.name[0]}


def read_torch(tensor: Any, stream: int | None) -> View:
    return tensor.data_ptr(), (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()), None


def _read_by_protocol(array: Any, stream: int | None) -> View:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface and (interface["typestr"] in _BY_TYPESTR or not hasattr(array, "__dlpack__")):
        return _read_interface(interface)
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"expected a GPU tensor with DLPack or the CUDA array interface, not {type(array).__name__}")
    kind, ordinal = array.__dlpack_device__()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return 0, ((), None, "", -1), None
    if stream is None and interface:
        stream = interface.get("stream")
    # A stream that is being captured cannot wait for work outside its graph; -1 asks the producer not to make it.
    is_capturing = stream is not None and stream > PER_THREAD_STREAM and capture_id(stream) is not None
    capsule = array.__dlpack__(stream=-1 if is_capturing else stream or LEGACY_STREAM)
    address, shape, strides, dtype = dlpack.read(capsule)
    return address, (shape, strides, dtype, int(ordinal)), stream or LEGACY_STREAM


def _read_interface(interface: dict[str, Any]) -> View:
    address, typestr, strides = interface["data"][0], interface["typestr"], interface.get("strides")
    if strides is not None:
        size = int(typestr[2:])
        if any(stride % size for stride in strides):
            raise InputError(f"strides of {strides} bytes are not whole elements")
        strides = tuple(stride // size for stride in strides)
    form = (
        tuple(interface["shape"]),
        strides,
        _BY_TYPESTR.get(typestr, typestr),
        device_of(address) if address else None,
    )
    return address, form, interface.get("stream")


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        torch = sys.modules.get("torch")
        return self.setdefault(kind, read_torch if torch and issubclass(kind, torch.Tensor) else _read_by_protocol)


READERS = _Readers()


def tensor_info(tensor: Any) -> TensorInfo:
    """Without waiting for the tensor's producer."""
    return READERS[type(tensor)](tensor, -1)[1]


def strides_of(form: TensorInfo) -> tuple[int, ...]:
    shape, strides, _, _ = form
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))) if strides is None else strides


def stream_handle(stream: Any) -> int:
    """From a raw handle, or a stream of torch, CuPy, cuda.core or cuda.bindings."""
    if isinstance(stream, int):
        return stream
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "__int__"):
        return int(stream)
    raise InputError(f"stream: expected a CUDA stream or its handle, not {type(stream).__name__}")


def torch_stream_getter() -> Callable[[int], int]:
    """From a device's ordinal to its current stream. The public way builds an object, and takes 4 µs."""
    getter: Callable[[int], int] = sys.modules["torch"]._C._cuda_getCurrentRawStream
    return getter


def allocator(like: object, context: Context, layout: Layout) -> Callable[[int], Any]:
    """A function from a stream to a new tensor of the same library as `like`."""
    name = layout.dtype.common_name
    if READERS[type(like)] is read_torch:
        torch = sys.modules["torch"]
        options = {"dtype": getattr(torch, name), "device": torch.device("cuda", context.ordinal)}
        return lambda _: torch.empty_strided(layout.shape, layout.strides, **options)
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(like, cupy.ndarray):
        strides = tuple(stride * layout.dtype.size for stride in layout.strides)

        def allocate(_: int) -> Any:
            with cupy.cuda.Device(context.ordinal):
                return cupy.ndarray(layout.shape, name, cupy.cuda.alloc(layout.nbytes), strides)

        return allocate
    return lambda stream: DeviceArray(context, layout, stream)
