"""This module moves a weight's tensors between the host, a GPU and torch."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from kernelctl.device import memory
from kernelctl.device.context import Context, context_for
from kernelctl.device.host_arrays import Array
from kernelctl.errors import InputError, unknown
from kernelctl.runtime.array import DeviceArray
from kernelctl.runtime.interop import READERS, View
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.problem import Layout
from kernelctl.spec.tensor_info import find_choice

LARGEST = {"bf16": 3.38e38, "f16": 65504.0}  # of each type of activations


class WeightTensors:
    """This is the base of dataclasses that hold a weight. On the host, NumPy arrays hold the bits of bf16 and FP8."""

    def cuda(self, device: int | None = None) -> Self:
        """Return a copy on the current GPU, or on the one given. It is complete on return, so any stream may use it."""
        arrays, context = self._host_arrays(), context_for(device)
        return self._with({name: _WeightArray(context, *each) for name, each in arrays.items()})

    def to_torch(self, device: Any = "cpu") -> Self:
        """Return the same weight as torch tensors on a device. On the CPU they share this one's memory."""
        return self._with({name: as_torch(*each).to(device) for name, each in self._host_arrays().items()})

    def _element_types(self) -> Mapping[str, str]:
        """Return the element type of each member that may hold a tensor."""
        raise NotImplementedError

    def _host_arrays(self) -> dict[str, tuple[Array, str]]:
        arrays = {name: (getattr(self, name), dtype) for name, dtype in self._element_types().items()}
        if not all(array is None or isinstance(array, np.ndarray) for array, _ in arrays.values()):
            raise InputError("the weight is on a GPU already, or holds torch tensors, which you move yourself")
        return {name: each for name, each in arrays.items() if each[0] is not None}

    def _with(self, tensors: Mapping[str, Any]) -> Self:
        return replace(self, **tensors)  # type: ignore[type-var]


def activation_type(dtype: Any) -> str:
    """Return `bf16` or `f16`, for any spelling of either."""
    if (choice := find_choice(dtype, list(LARGEST))) is None:
        raise InputError(unknown("dtype", str(dtype), LARGEST))
    return str(choice)


def as_torch(bits: Array, dtype: str) -> Any:
    """Return a torch tensor of this element type, with the array's bits."""
    import torch

    octets = torch.from_numpy(np.ascontiguousarray(bits).reshape(-1).view(np.uint8))
    return octets.view(getattr(torch, DTYPES[dtype].common_name)).reshape(bits.shape)


class _WeightArray(DeviceArray):
    """A `_WeightArray` is uploaded once, so a call need not ask the driver where it is, nor wait for a stream."""

    def __init__(self, context: Context, values: Array, dtype: str) -> None:
        strides = tuple(int(np.prod(values.shape[axis + 1 :])) for axis in range(values.ndim))
        layout = Layout(DTYPES[dtype], values.shape, strides)
        self._owner = DeviceArray(context, layout, 0)
        super().__init__(context, layout, 0, self._owner._address)
        with context.entered():
            memory.upload(self._address, np.ascontiguousarray(values))
        self.view: View = (self._address, (values.shape, strides, dtype, context.ordinal), None)
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_available():
            # The same memory, for torch.compile. Its CUDA graphs would copy an input that is not a parameter.
            self.torch_tensor = torch.nn.Parameter(torch.from_dlpack(self._owner), requires_grad=False)


READERS[_WeightArray] = lambda array, _: array.view
