"""This module holds a packed weight, as the tensors and problem values that the kernels take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import encode
from kernelctl.errors import InputError
from kernelctl.kernels.gemm_quant.mxfp4 import Mxfp4Layer, pack_mxfp4
from kernelctl.kernels.gemm_quant.packing import Layer, pack
from kernelctl.kernels.gemm_quant.panels import alternating
from kernelctl.kernels.weight_tensors import WeightTensors, activation_type
from kernelctl.spec.dtypes import DTYPES


@dataclass(frozen=True, eq=False)
class QuantizedWeight(WeightTensors):
    """A `QuantizedWeight` is one layer of integers or MXFP4, packed for `gemm_quant`.

    Its tensors are NumPy arrays on the host, or anything that the ops take on a GPU, such as torch's.
    """

    data: Any
    order: Any  # or None
    bias: Any  # or None
    problem: Mapping[str, Any]

    @staticmethod
    def from_layer(layer: Layer | Mxfp4Layer, dtype: str, gated: bool = False) -> "QuantizedWeight":
        """Return a layer packed for activations of this type. With `gated`, its first half is the gate."""
        if gated:
            layer = layer.columns(gate_order(layer.shape[0]))
        data, order, problem = pack(layer, dtype) if isinstance(layer, Layer) else pack_mxfp4(layer, dtype)
        bias = None if layer.bias is None else encode(layer.bias, DTYPES[dtype])
        return QuantizedWeight(data, order, bias, problem | ({"gated": 1} if gated else {}))

    @staticmethod
    def from_mxfp4(blocks: Any, scales: Any, *, dtype: Any = "bf16", gated: bool = False) -> "QuantizedWeight":
        """Return MXFP4 in gpt-oss's layout, packed: uint8 `blocks` [N, K / 32, 16] and `scales` [N, K / 32].

        NumPy arrays give a weight on the host, and torch tensors one on their device.
        """
        is_torch = hasattr(blocks, "cpu")
        arrays = [np.asarray(each.cpu() if hasattr(each, "cpu") else each) for each in (blocks, scales)]
        weight = QuantizedWeight.from_layer(Mxfp4Layer.checked("scales", *arrays), activation_type(dtype), gated)
        return weight.to_torch(blocks.device) if is_torch else weight

    @property
    def shape(self) -> tuple[int, int]:
        """Return N and K."""
        return self.problem["n"], self.problem["k"]

    def _element_types(self) -> Mapping[str, str]:
        return {"data": "u8", "order": "i32", "bias": self.problem["dtype"]}

    def __repr__(self) -> str:
        return f"<QuantizedWeight {' '.join(f'{name}={value}' for name, value in self.problem.items() if value)}>"


def gate_order(n: int) -> Any:
    """Return the order in which a gated weight's columns are packed: each gate just before its up."""
    if n % 2:
        raise InputError(f"a gated weight has two equal halves, and this one has {n} outputs")
    return alternating(n)
