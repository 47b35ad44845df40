"""This module holds a layer's experts, as the tensors and problem values that the `moe` kernel takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelctl.errors import InputError
from kernelctl.kernels.weight_tensors import WeightTensors


class ExpertPacking(NamedTuple):
    """An `ExpertPacking` says how integer or MXFP4 experts are packed. W1 and W2 are packed alike."""

    weight_type: str  # int4, int8 or mxfp4
    width: int  # the inputs of W2, before they were padded to whole blocks
    group: int = 128
    zeros: bool = False
    version: int = 1


@dataclass(frozen=True, eq=False)
class Experts(WeightTensors):
    """An `Experts` has the stacked weights of one layer's experts. It neither copies nor checks them; `ops.moe` checks.

    `w1` is [E, 2 * I, H], or [E, I, H] if `gate_order` is `none`, and `w2` is [E, H, I]. They have the tokens' type,
    or are e4m3 with float32 scales: [E, rows / 128, columns / 128] rounded up, or [E, rows, 1]. Biases are [E, rows].
    `gate_order` says where `w1` and its bias have the gate's rows: `gate_first`, `up_first` or `interleaved`.

    With a `packing`, each weight is bytes, [E, panels, bytes of a panel], laid out as for `gemm_quant` with one width
    and no permutation. A packed `w1` has each gate just before its up, so `gate_order` then describes only the bias.
    """

    w1: Any
    w2: Any
    w1_scales: Any = None
    w2_scales: Any = None
    w1_bias: Any = None
    w2_bias: Any = None
    gate_order: str = "gate_first"
    packing: ExpertPacking | None = None
    dtype: str | None = None  # of NumPy arrays that hold 16-bit floats as their bits, and of packed scales

    def _element_types(self) -> Mapping[str, str]:
        if self.dtype is None:
            raise InputError("only experts from read_experts or pack_experts can be moved; move other tensors yourself")
        stored = "u8" if self.packing else self.dtype if self.w1_scales is None else "e4m3"
        types = {"w1": stored, "w2": stored, "w1_scales": "f32", "w2_scales": "f32"}
        return types | {"w1_bias": self.dtype, "w2_bias": self.dtype}

    def __repr__(self) -> str:
        return f"<Experts w1={list(self.w1.shape)} w2={list(self.w2.shape)} {self.packing or self.w1.dtype}>"
