"""This module reads the caller's tensors and streams, whichever library they come from."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from kernelctl.device.context import device_of
from kernelctl.device.streams import LEGACY_STREAM, PER_THREAD_STREAM, capture_id
from kernelctl.errors import InputError
from kernelctl.runtime import dlpack
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.tensor_info import TensorInfo, strides_of

# A tensor's address, its description, and the stream on which its data is ready, if its library names one.
View = tuple[int, TensorInfo, int | None]
# A reader takes a tensor and the stream that will use it, which is None if that is not known yet.
Reader = Callable[[Any, int | None], View]

_NO_WAIT = -1  # DLPack's stream for "do not order my work after yours"
_BY_TYPESTR = {dtype.storage: dtype.common_name for dtype in DTYPES.values() if dtype.storage[1] == dtype.name[0]}


def is_torch(value: object) -> bool:
    """Return whether a value is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_cupy(value: object) -> bool:
    """Return whether a value is a CuPy array, without importing CuPy."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def _read_torch(tensor: Any, stream: int | None) -> View:
    if tensor.is_neg():
        raise InputError("is lazily negated, so its memory holds the opposite values; pass tensor.resolve_neg()")
    dtype = tensor.dtype
    if dtype.is_complex and tensor.is_conj():
        raise InputError("is lazily conjugated, so its memory holds other values; pass tensor.resolve_conj()")
    try:
        return tensor.data_ptr(), (tensor.shape, tensor.stride(), dtype, tensor.get_device()), None
    except RuntimeError:
        raise InputError("has no strided memory: it is sparse or nested, or inside a torch.func transform") from None


def _refuse_subclass(tensor: Any, stream: int | None) -> View:
    raise InputError(
        f"has the type {type(tensor).__name__}, whose values only torch's own operators can read; pass the plain "
        "tensor, such as that of AsyncCollectiveTensor.wait() or DTensor.to_local()"
    )


def _read_by_protocol(array: Any, stream: int | None) -> View:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface and (interface["typestr"] in _BY_TYPESTR or not hasattr(array, "__dlpack__")):
        return _read_interface(interface)
    if not hasattr(array, "__dlpack__"):
        raise InputError(
            f"has the type {type(array).__name__}; expected a GPU tensor with DLPack or the CUDA array interface"
        )
    kind, ordinal = array.__dlpack_device__()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return 0, ((), None, "", -1), None
    if stream is None and interface:
        stream = interface.get("stream")
    # A stream that is being captured cannot wait for work outside its graph.
    is_capturing = stream is not None and stream > PER_THREAD_STREAM and capture_id(stream) is not None
    capsule = array.__dlpack__(stream=_NO_WAIT if is_capturing else stream or LEGACY_STREAM)
    address, shape, strides, dtype = dlpack.read(capsule)
    return address, (shape, strides, dtype, int(ordinal)), stream or LEGACY_STREAM


def _read_interface(interface: dict[str, Any]) -> View:
    address, typestr, strides = interface["data"][0], interface["typestr"], interface.get("strides")
    if interface.get("mask") is not None:
        raise InputError("is a masked array, and kernels read every element")
    if strides is not None:
        size = int(typestr[2:])
        if any(stride % size for stride in strides):
            raise InputError(f"has strides of {strides} bytes, which are not whole elements")
        strides = tuple(stride // size for stride in strides)
    device = device_of(address) if address else None
    info = (tuple(interface["shape"]), strides, _BY_TYPESTR.get(typestr, typestr), device)
    return address, info, interface.get("stream")


class _Readers(dict[type, Reader]):
    """This maps a tensor's type to its reader. A reader's error is a sentence that lacks only the tensor's name."""

    def __missing__(self, kind: type) -> Reader:
        torch = sys.modules.get("torch")
        if not (torch and issubclass(kind, torch.Tensor)):
            return self.setdefault(kind, _read_by_protocol)
        is_plain = kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
        return self.setdefault(kind, _read_torch if is_plain else _refuse_subclass)


READERS = _Readers()


def read(name: str, tensor: Any, stream: int | None) -> View:
    """Return the view of a tensor, which is called `name` in an error."""
    try:
        return READERS[type(tensor)](tensor, stream)
    except InputError as error:
        raise InputError(f"{name} {error}") from None


def tensor_info(name: str, tensor: Any) -> TensorInfo:
    """Return a tensor's shape, strides and type, without waiting for its producer. torch.compile can trace this."""
    if is_torch(tensor):
        return tensor.shape, tensor.stride(), tensor.dtype, None
    return read(name, tensor, _NO_WAIT)[1]


def has_memory(tensor: Any, address: int, nbytes: int) -> bool:
    """Return whether a tensor's `nbytes` bytes exist, as far as its library can tell. FSDP frees a tensor's storage."""
    if not address or not is_torch(tensor):
        return bool(address)
    storage = tensor.untyped_storage()
    start: int = storage.data_ptr()
    return start != 0 and address + nbytes <= start + storage.nbytes()


def is_read_only(tensor: Any) -> bool:
    """Return whether a tensor's array interface forbids writing to it, as JAX's does."""
    interface = None if is_torch(tensor) else getattr(tensor, "__cuda_array_interface__", None)
    return bool(interface and interface["data"][1])


class _Row(NamedTuple):
    matrix: Any


def _read_row(row: _Row, stream: int | None) -> View:
    address, info, producer = READERS[type(row.matrix)](row.matrix, stream)
    shape, strides = info[0], strides_of(info)
    return address, ((*shape[:-2], shape[-1]), (*strides[:-2], strides[-1]), *info[2:]), producer


READERS[_Row] = _read_row


def first_row(matrix: Any) -> Any:
    """Return `matrix[..., 0, :]` as a view. Other libraries than torch may have no indexing, or may make a copy."""
    return matrix.select(-2, 0) if is_torch(matrix) else _Row(matrix)


class _Column(NamedTuple):
    vector: Any


def _read_column(column: _Column, stream: int | None) -> View:
    address, info, producer = READERS[type(column.vector)](column.vector, stream)
    count, step = (info[0][-1], strides_of(info)[-1]) if info[0] else (1, 1)
    return address, ((count, 1), (step, 1), *info[2:]), producer


READERS[_Column] = _read_column


def as_column(vector: Any) -> Any:
    """Return a tensor of shape [], [N] or [1, N] as a view of shape [N, 1]."""
    return vector.reshape(vector.numel(), 1) if is_torch(vector) else _Column(vector)


def stream_handle(stream: Any) -> int:
    """Return the handle of a stream of torch, CuPy, cuda.core or cuda.bindings, or a handle as it is.

    The null stream becomes the legacy stream's own handle, since cuda.bindings can be set to read 0 as the per-thread
    stream.
    """
    if isinstance(stream, int):
        return stream or LEGACY_STREAM
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute)) or LEGACY_STREAM
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1]) or LEGACY_STREAM
    if hasattr(stream, "__int__"):
        return int(stream) or LEGACY_STREAM
    raise InputError(f"stream: expected a CUDA stream or its handle, not {type(stream).__name__}")


def torch_stream_getter() -> Callable[[int], int]:
    """Return the function from a device's ordinal to torch's current stream. torch's public one takes 4 µs."""
    getter: Callable[[int], int] = sys.modules["torch"]._C._cuda_getCurrentRawStream
    return getter
