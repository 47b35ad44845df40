"""This module joins layers that share their input into one, along N."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernelctl.errors import InputError
from kernelctl.kernels.checkpoints.layer_tensors import LayerTensors
from kernelctl.kernels.checkpoints.weights import FP8_BLOCK, AnyLayer, BlockFp8Weight, DenseWeight, W8A8Weight
from kernelctl.kernels.gemm_quant.mxfp4 import Mxfp4Layer
from kernelctl.kernels.gemm_quant.packing import Layer

# The members of each kind of layer that have N as their first axis.
_ALONG_N = {
    Layer: (),
    Mxfp4Layer: ("codes", "exponents"),
    DenseWeight: ("data",),
    BlockFp8Weight: ("data", "scales"),
    W8A8Weight: ("data", "scales", "sums"),
}
# The members that must be equal, and what errors call them.
_SHARED = {
    "bits": "widths or groups",
    "groups": "groups or act-order",
    "inputs": "row permutations",
    "weight_type": "types",
    "activations": "schemes for activations",
    "input_scale": "input scales",
    "input_zero_point": "input zero points",
}


def stack(layers: Sequence[AnyLayer], sources: Sequence[LayerTensors]) -> AnyLayer:
    """Return one layer with the columns of all, in order. `sources` names them in errors."""
    first: Any = layers[0]
    if len(layers) == 1:
        return layers[0]
    for before, layer, source in zip(layers, layers[1:], sources[1:], strict=False):
        if reason := _obstacle(before, layer):
            raise InputError(
                f"{source.files.source}: {source.layer} cannot be stacked with {sources[0].layer}: {reason}"
            )
    names = [name for name in _ALONG_N[type(first)] if getattr(first, name) is not None]
    joined = {name: np.concatenate([getattr(layer, name) for layer in layers]) for name in names}
    if integers := [layer for layer in layers if isinstance(layer, Layer)]:
        joined["codes"] = np.concatenate([layer.codes.T for layer in integers]).T
        joined["scales"] = np.hstack([layer.scales for layer in integers])
        joined["zeros"] = np.hstack([layer.zero_points for layer in integers])
    if any(layer.bias is not None for layer in layers):
        joined["bias"] = np.concatenate(
            [np.zeros(each.shape[0]) if each.bias is None else each.bias for each in layers]
        )
    stacked: AnyLayer = replace(first, **joined)
    return stacked


def _obstacle(before: AnyLayer, after: AnyLayer) -> str | None:
    if type(before) is not type(after):
        return "their formats differ"
    if before.shape[1] != after.shape[1]:
        return f"they have K = {after.shape[1]} and {before.shape[1]}"
    if isinstance(before, BlockFp8Weight) and before.shape[0] % FP8_BLOCK:
        return f"N = {before.shape[0]} ends inside a block of {FP8_BLOCK}"
    if (
        isinstance(before, W8A8Weight)
        and isinstance(after, W8A8Weight)
        and (before.sums is None) != (after.sums is None)
    ):
        return "only one's activations have zero points"
    for name, meaning in _SHARED.items():
        if hasattr(before, name) and not np.array_equal(getattr(before, name), getattr(after, name)):
            return f"their {meaning} differ"
    return None
