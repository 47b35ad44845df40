"""This module packs stacked experts that are in memory: floats by rounding them to nearest, and MXFP4 as it is."""

from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array, decode
from kernelctl.errors import InputError, unknown
from kernelctl.kernels.gemm_quant import rounding
from kernelctl.kernels.gemm_quant.mxfp4 import GROUP, Mxfp4Layer, pack_mxfp4
from kernelctl.kernels.gemm_quant.panels import alternating, library_of
from kernelctl.kernels.moe.experts import ExpertPacking, Experts
from kernelctl.kernels.weight_tensors import activation_type, as_torch
from kernelctl.spec.dtypes import DTYPES

_GATE_ORDERS = ("gate_first", "up_first", "interleaved", "none")


def pack_experts(
    experts: Experts, bits: int | None = None, group: int = -1, *, symmetric: bool = True, dtype: Any = None
) -> Experts:
    """Return experts packed for `ops.moe`: NumPy arrays on the host, and torch tensors on their device.

    Floats are rounded to `bits`, 4 or 8, with a scale for each channel or each `group` of one. MXFP4 takes no `bits`:
    its weights are uint8 [E, N, K / 32, 16], and its scales uint8 [E, N, K / 32]. `dtype` is that of the activations,
    and by default the weights', or bf16 for MXFP4.
    """
    if not isinstance(experts, Experts) or experts.packing is not None:
        raise InputError("pack_experts: experts must be an ops.Experts that is not packed yet, such as Experts(w1, w2)")
    if experts.gate_order not in _GATE_ORDERS:
        raise InputError(f"pack_experts: {unknown('gate_order', experts.gate_order, _GATE_ORDERS)}")
    w1, w2 = _floats(experts, "w1"), _floats(experts, "w2")
    if is_mxfp4 := experts.w1_scales is not None or experts.w2_scales is not None:
        if bits is not None:
            raise InputError("pack_experts: experts with scales are quantised already, and take no bits")
        layers = [_mxfp4_layers(experts, name) for name in ("w1", "w2")]
        shapes = [(len(each), *each[0].shape) for each in layers]
    else:
        rounding.check_rounding(bits, group)
        for name, weight in (("w1", w1), ("w2", w2)):
            if not rounding.is_float_array(weight) or len(weight.shape) != 3 or 0 in weight.shape:
                raise InputError(f"pack_experts: {name} must be floats [E, N, K], not {rounding.describe(weight)}")
        shapes = [tuple(w1.shape), tuple(w2.shape)]
    count, hidden, width = shapes[1]
    if shapes[0] != (wanted := (count, width if experts.gate_order == "none" else 2 * width, hidden)):
        raise InputError(f"pack_experts: w1 must have E, N and K of {wanted} to match w2, not {shapes[0]}")

    dtype = activation_type(dtype or experts.dtype or ("bf16" if is_mxfp4 else w1.dtype))
    orders = (packed_order(experts.gate_order, shapes[0][1]), None)
    if bits is None:
        packing = ExpertPacking("mxfp4", width, GROUP)
        packed = [_pack_mxfp4(*each, dtype) for each in zip(layers, (w1, w2), orders, strict=True)]
    else:
        packing = ExpertPacking(f"int{bits}", width, rounding.stored_group(group), not symmetric)
        packed = [
            library_of(weight).stack([rounding.rounded_panels(m, order, bits, group, symmetric, dtype) for m in weight])
            for weight, order in zip((w1, w2), orders, strict=True)
        ]
    biases = {name: _bias(experts, name, dtype) for name in ("w1_bias", "w2_bias")}
    return Experts(packed[0], packed[1], **biases, gate_order=experts.gate_order, packing=packing, dtype=dtype)


def packed_order(gate_order: str, rows: int) -> Array | None:
    """Return the order in which W1's rows are packed, or None if they are in it."""
    if gate_order in ("none", "interleaved"):
        return None
    return alternating(rows) if gate_order == "gate_first" else (alternating(rows) + rows // 2) % rows


def _floats(experts: Experts, name: str) -> Any:
    """Return a tensor, as floats if it is a NumPy array of their bits."""
    tensor = getattr(experts, name)
    is_bits = isinstance(tensor, np.ndarray) and tensor.dtype == np.uint16 and experts.dtype == "bf16"
    return decode(tensor, DTYPES["bf16"]) if is_bits else tensor


def _bias(experts: Experts, name: str, dtype: str) -> Any:
    if (bias := _floats(experts, name)) is not None and not rounding.is_float_array(bias):
        raise InputError(f"pack_experts: {name} must be floats, not {rounding.describe(bias)}")
    return None if bias is None else rounding.stored_as(bias, dtype)


def _mxfp4_layers(experts: Experts, name: str) -> list[Mxfp4Layer]:
    pair = getattr(experts, name), getattr(experts, f"{name}_scales")
    if not all("uint8" in str(getattr(each, "dtype", "")) and each.ndim > 2 and len(each) for each in pair):
        found = " and ".join(map(rounding.describe, pair))
        raise InputError(f"pack_experts: {name} and its scales must be MXFP4, as uint8 for each expert, not {found}")
    blocks, scales = (np.asarray(each.cpu() if hasattr(each, "cpu") else each) for each in pair)
    if len(blocks) != len(scales):
        raise InputError(f"pack_experts: {name} has {len(blocks)} experts, and its scales {len(scales)}")
    return [Mxfp4Layer.checked(f"pack_experts: {name}_scales", *each) for each in zip(blocks, scales, strict=True)]


def _pack_mxfp4(layers: list[Mxfp4Layer], given: Any, order: Array | None, dtype: str) -> Any:
    """Return the packed bytes, where the `given` tensor is."""
    data = np.stack([pack_mxfp4(layer if order is None else layer.columns(order), dtype)[0] for layer in layers])
    return data if isinstance(given, np.ndarray) else as_torch(data, "u8").to(given.device)
