"""This module reads and writes the DLPack exchange format, through ctypes."""

import ctypes
from typing import Any

from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.problem import Layout

CUDA, CUDA_MANAGED = 2, 13
_NAME = b"dltensor"
_NAMES = {(dtype.dlpack_code, dtype.size * 8, 1): dtype.common_name for dtype in DTYPES.values()}
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", _Callback),
    )


def _python_api(name: str, result: Any, *args: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


_new_capsule = _python_api("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, _Callback)
_has_name = _python_api("PyCapsule_IsValid", ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p)
_contents = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_exported: dict[int, tuple[_ManagedTensor, object]] = {}  # exports that a consumer still holds, and their owners


def read(capsule: object) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, str]:
    """Return a capsule's address, shape, strides and element type. It is not consumed, so it still frees itself."""
    tensor = _ManagedTensor.from_address(_contents(id(capsule), _NAME))
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    dtype = _NAMES.get((tensor.code, tensor.bits, tensor.lanes), f"DLPack type {tensor.code} of {tensor.bits} bits")
    return (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim]), strides, dtype


def export(address: int, layout: Layout, ordinal: int, owner: object) -> object:
    """Return a capsule for a tensor. `owner` is kept alive until the consumer has finished with it."""
    extents = ctypes.c_int64 * len(layout.shape)
    tensor = _ManagedTensor(
        *(address, CUDA, ordinal, len(layout.shape), layout.dtype.dlpack_code, layout.dtype.size * 8, 1),
        *(extents(*layout.shape), extents(*layout.strides), 0, None, _release),
    )
    _exported[ctypes.addressof(tensor)] = (tensor, owner)
    return _new_capsule(ctypes.addressof(tensor), _NAME, _drop_capsule)


def _forget(tensor: int) -> None:
    _exported.pop(tensor, None)


def _forget_if_unused(capsule: int) -> None:
    if _has_name(capsule, _NAME):  # a consumer renames the capsule, and calls the deleter itself
        _exported.pop(_contents(capsule, _NAME), None)


_release, _drop_capsule = _Callback(_forget), _Callback(_forget_if_unused)
# A consumer may call these while the interpreter shuts down, after this module is gone.
for _callback in (_release, _drop_capsule):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_callback))
