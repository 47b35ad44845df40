"""This module copies a caller's tensors to NumPy, and makes new ones in the caller's library.

On the host, bf16 and FP8 have the types of ml_dtypes.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np

from kernelctl.device import host_arrays
from kernelctl.device.context import context_for
from kernelctl.device.host_arrays import Array
from kernelctl.errors import InputError
from kernelctl.runtime.interop import is_cupy, is_torch, read
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.problem import Layout
from kernelctl.spec.tensor_info import TensorInfo, dtype_name, strides_of

FromHost = Callable[[Array], Any]  # returns a copy, as a tensor of some library on some device


def to_host(name: str, tensor: Any) -> Array:
    """Return a copy of a tensor's values. `name` names it in errors."""
    if is_torch(tensor):
        return _from_torch(name, tensor)
    if is_cupy(tensor):
        return np.asarray(tensor.get())
    if isinstance(tensor, np.ndarray | np.generic | int | float | complex | list):
        with suppress(ValueError):
            if (values := np.array(tensor)).dtype.kind not in "OSU":
                return values
        raise InputError(f"{name} is not an array of numbers")
    address, info, _ = read(name, tensor, None)
    if info[3] == -1:
        return np.from_dlpack(tensor).copy()
    if dtype_name(info[2]) not in DTYPES:
        raise InputError(f"{name} has the element type {info[2]}, which no kernel takes")
    layout = Layout(DTYPES[dtype_name(info[2])], tuple(info[0]), strides_of(info))
    with context_for(info[3]).entered():
        return host_arrays.rounded(host_arrays.download(address, layout), layout.dtype)


def info_of(name: str, tensor: Any) -> TensorInfo:
    """Return a tensor's shape, strides, type and GPU, wherever it lies."""
    if is_torch(tensor) and tensor.layout == sys.modules["torch"].strided:
        return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.get_device()
    if not isinstance(tensor, np.ndarray | np.generic):
        if not hasattr(tensor, "__dlpack__") and not hasattr(tensor, "__cuda_array_interface__"):
            raise InputError(f"{name} has the type {type(tensor).__name__}; expected a torch, CuPy or NumPy tensor")
        if (info := read(name, tensor, None)[1])[3] != -1:
            return info
        tensor = np.from_dlpack(tensor)
    return tensor.shape, tuple(stride // tensor.itemsize for stride in tensor.strides), tensor.dtype.name, -1


def like(tensor: Any) -> FromHost:
    """Return the function that makes tensors of the same library on the same device. Other libraries get NumPy's."""
    if is_torch(tensor):
        device = tensor.device
        return lambda values: _to_torch(values).to(device)
    if is_cupy(tensor):
        cupy, ordinal = sys.modules["cupy"], tensor.device.id

        def to_cupy(values: Array) -> Any:
            with cupy.cuda.Device(ordinal):
                return cupy.asarray(widened(values))

        return to_cupy
    return lambda values: np.array(widened(values))


def widened(values: Array) -> Array:
    """Return bf16 or FP8 values as float32, and any others as they are."""
    return values.astype(np.float32) if _is_narrow(values.dtype.name) else values


def no_gradients() -> AbstractContextManager[object]:
    """Return a context in which torch, if it is in use, records nothing for autograd."""
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext()


def _is_narrow(dtype: str) -> bool:
    """Return whether a type, by its name in torch or NumPy, is one of those that ml_dtypes adds."""
    return dtype.startswith(("bfloat16", "float8_"))


def _from_torch(name: str, tensor: Any) -> Array:
    torch, dtype = sys.modules["torch"], str(tensor.dtype).removeprefix("torch.")
    try:
        dense = tensor.detach().resolve_conj().resolve_neg().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if not _is_narrow(dtype):
            return np.asarray(dense.numpy())
        import ml_dtypes  # slow to import, and most processes never need it

        bits = dense.view(getattr(torch, f"int{8 * dense.element_size()}"))
        return np.asarray(bits.numpy().view(getattr(ml_dtypes, dtype)))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{name} cannot be copied to the host: {str(error).splitlines()[0]}") from None


def _to_torch(values: Array) -> Any:
    torch, copy = sys.modules["torch"], np.array(values, order="C")
    if not _is_narrow(values.dtype.name):
        return torch.from_numpy(copy)
    return torch.from_numpy(copy.view(f"i{values.itemsize}")).view(getattr(torch, values.dtype.name))
