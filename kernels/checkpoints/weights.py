"""This module holds the layers of a checkpoint that the operators take as they are, without packing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelctl.kernels.gemm_quant.mxfp4 import Mxfp4Layer
from kernelctl.kernels.gemm_quant.packing import Layer
from kernelctl.kernels.weight_tensors import WeightTensors

FP8_BLOCK = 128


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Matrix(WeightTensors):
    data: Any  # [N, K]
    dtype: str  # of the activations and the bias
    bias: Any = None

    @property
    def shape(self) -> tuple[int, int]:
        """Return N and K."""
        return self.data.shape[0], self.data.shape[1]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} n={self.shape[0]} k={self.shape[1]} dtype={self.dtype}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DenseWeight(_Matrix):
    """A `DenseWeight` is a layer of 16-bit floats, for `gemm`."""

    def _element_types(self) -> Mapping[str, str]:
        return {"data": self.dtype, "bias": self.dtype}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BlockFp8Weight(_Matrix):
    """A `BlockFp8Weight` is a layer of e4m3 with a float32 scale for each 128 x 128, for `gemm_fp8`."""

    scales: Any

    def _element_types(self) -> Mapping[str, str]:
        return {"data": "e4m3", "scales": "f32", "bias": self.dtype}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class W8A8Weight(_Matrix):
    """A `W8A8Weight` is a layer of int8 or e4m3 with float32 scales [N, 1], for `gemm_w8a8`.

    Its activations have the same type. They are scaled dynamically by `token` or by `tensor`, or are `static`, with an
    `input_scale`. If they have zero points, `sums` has the sum of each row of the weight.
    """

    weight_type: str  # int8 or e4m3
    scales: Any
    activations: str
    input_scale: Any = None  # f32 [1]
    input_zero_point: Any = None  # i32 [1]
    sums: Any = None  # i32 [N]

    def _element_types(self) -> Mapping[str, str]:
        types = {"data": "i8" if self.weight_type == "int8" else "e4m3", "scales": "f32", "bias": self.dtype}
        return types | {"input_scale": "f32", "input_zero_point": "i32", "sums": "i32"}


# A layer as it is read. Until it is finished for an operator, its bias is floats.
AnyLayer = Layer | Mxfp4Layer | DenseWeight | BlockFp8Weight | W8A8Weight
