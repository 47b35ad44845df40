"""This module reads a quantised layer from a checkpoint, and puts it on a GPU."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kernelctl.device import memory
from kernelctl.device.context import Context, context_for
from kernelctl.device.host_arrays import Array, encode
from kernelctl.errors import InputError, unknown
from kernelctl.kernels.gemm_quant.checkpoint import Checkpoint
from kernelctl.kernels.gemm_quant.formats import read_layer
from kernelctl.kernels.gemm_quant.packing import Layer, pack
from kernelctl.runtime.array import DeviceArray
from kernelctl.runtime.interop import READERS, View
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.problem import Layout
from kernelctl.spec.tensor_info import find_choice

_LARGEST = {"bf16": 3.38e38, "f16": 65504.0}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A `QuantizedWeight` is one layer, packed as the tensors and problem values that the kernels take.

    On the host the tensors are NumPy arrays.
    """

    data: Any
    order: Any  # or None
    bias: Any  # or None
    problem: Mapping[str, Any]

    @staticmethod
    def from_layer(layer: Layer, dtype: str, gated: bool = False) -> "QuantizedWeight":
        """Return a layer packed for activations of this type. If `gated`, it is packed for a gated epilogue."""
        data, order, problem = pack(_with_halves_in_turn(layer) if gated else layer, dtype)
        problem |= {"gated": 1} if gated else {}
        return QuantizedWeight(data, order, None if layer.bias is None else encode(layer.bias, DTYPES[dtype]), problem)

    @property
    def shape(self) -> tuple[int, int]:
        """Return N and K."""
        return self.problem["n"], self.problem["k"]

    def cuda(self, device: int | None = None) -> "QuantizedWeight":
        """Return a copy on the current GPU, or on the one given. It is complete on return, so any stream may use it."""
        if not isinstance(self.data, np.ndarray):
            raise InputError("the weight is on a GPU already")
        context = context_for(device)
        types = {"data": "u8", "order": "i32", "bias": self.problem["dtype"]}
        arrays = {name: getattr(self, name) for name in types if getattr(self, name) is not None}
        copies: dict[str, Any] = {name: _WeightArray(context, array, types[name]) for name, array in arrays.items()}
        return replace(self, **copies)

    def __repr__(self) -> str:
        return f"<QuantizedWeight {' '.join(f'{name}={value}' for name, value in self.problem.items() if value)}>"


def read_quantized(folder: str | Path, layer: str, *, dtype: Any = "f16", n: int | None = None) -> QuantizedWeight:
    """Return one layer of a GPTQ, AWQ or EXL2 checkpoint, such as `model.layers.0.mlp.up_proj`. This needs no GPU.

    `dtype` is that of the activations, f16 or bf16. EXL2 pads N to a multiple of 32: `n` gives the true one.
    """
    if (choice := find_choice(dtype, list(_LARGEST))) is None:
        raise InputError(unknown("dtype", str(dtype), _LARGEST))
    dtype = str(choice)
    checkpoint = Checkpoint(Path(folder), layer)
    found = read_layer(checkpoint, n)
    for name, values in (("scales", found.scales), ("bias", found.bias)):
        if values is not None and values.dtype != np.float16 and float(np.abs(values).max()) > _LARGEST[dtype]:
            raise checkpoint.error(name, f"has a value too large for {dtype}")
    return QuantizedWeight.from_layer(found, dtype)


def _with_halves_in_turn(layer: Layer) -> Layer:
    """Return a stacked layer with each of the gate's columns followed by the same one of the up. The bias stays."""
    if (n := layer.codes.shape[1]) % 2:
        raise InputError(f"a gated weight has two equal halves, and this one has {n} outputs")
    order = np.arange(n).reshape(2, -1).T.ravel()
    zeros = None if layer.zeros is None else layer.zeros.take(order, axis=1)
    return replace(layer, codes=layer.codes.take(order, axis=1), scales=layer.scales.take(order, axis=1), zeros=zeros)


class _WeightArray(DeviceArray):
    """A `_WeightArray` is uploaded once, so a call need not ask the driver where it is, nor wait for a stream."""

    def __init__(self, context: Context, values: Array, dtype: str) -> None:
        strides = (*values.shape[1:], 1)
        layout = Layout(DTYPES[dtype], values.shape, strides)
        self._owner = DeviceArray(context, layout, 0)
        super().__init__(context, layout, 0, self._owner._address)
        with context.entered():
            memory.upload(self._address, values)
        self.view: View = (self._address, (values.shape, strides, dtype, context.ordinal), None)
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_available():
            # The same memory, for torch.compile. Its CUDA graphs would copy an input that is not a parameter.
            self.torch_tensor = torch.nn.Parameter(torch.from_dlpack(self._owner), requires_grad=False)


READERS[_WeightArray] = lambda array, _: array.view
