"""This module reads layers whose `quant_method` is `fp8`, and the e4m3 tensors that other formats share."""

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.kernels.checkpoints.layer_tensors import FLOATS, LayerTensors
from kernelctl.kernels.checkpoints.settings import Settings
from kernelctl.kernels.checkpoints.weights import FP8_BLOCK, BlockFp8Weight, W8A8Weight
from kernelctl.spec.expr.tree import cdiv


def read_fp8(tensors: LayerTensors, settings: Settings, dtype: str) -> BlockFp8Weight | W8A8Weight:
    """Return a layer with scales for blocks, as DeepSeek's and Qwen's have, or for the tensor or its channels."""
    scale = "weight_scale" if tensors.has("weight_scale") else "weight_scale_inv"  # either multiplies
    if settings.values.get("weight_block_size") is not None:
        settings.get(["weight_block_size"], [[FP8_BLOCK, FP8_BLOCK]])
        settings.get(["activation_scheme"], ["dynamic"], "dynamic")
        return read_blocks(tensors, scale, dtype)
    is_static = settings.get(["activation_scheme"], ["dynamic", "static"], "dynamic") == "static"
    of_input = "activation_scale" if tensors.has("activation_scale") else "input_scale"
    data = read_e4m3(tensors)
    tensors.allow_only("weight", scale, of_input)
    scales = tensors.read(scale, FLOATS, None)
    if scales.size != 1 and scales.shape not in ((len(data),), (len(data), 1)):
        raise tensors.error(scale, f"must have one element or the shape [{len(data)}, 1], not {list(scales.shape)}")
    return W8A8Weight(
        data=data,
        dtype=dtype,
        weight_type="e4m3",
        scales=for_each_row(scales, len(data)),
        activations="static" if is_static else "token",
        input_scale=read_input_scale(tensors, of_input) if is_static else None,
    )


def read_blocks(tensors: LayerTensors, scale: str, dtype: str) -> BlockFp8Weight:
    """Return a layer whose tensor `scale` has one for each block."""
    data = read_e4m3(tensors)
    tensors.allow_only("weight", scale)
    shape, why = [cdiv(extent, FP8_BLOCK) for extent in data.shape], f"weight is {list(data.shape)}, in blocks of 128"
    scales = tensors.read(scale, [*FLOATS, "F8_E8M0"], shape, why)
    return BlockFp8Weight(data=data, dtype=dtype, scales=scales.astype(np.float32))


def read_e4m3(tensors: LayerTensors) -> Array:
    """Return the bits of a layer's weight."""
    return tensors.read_as_stored("weight", ["F8_E4M3"], [None, None]).view(np.uint8)


def read_input_scale(tensors: LayerTensors, name: str) -> Array:
    """Return the one scale of static activations, which they are divided by."""
    if (scale := tensors.read_one(name, FLOATS))[0] <= 0:
        raise tensors.error(name, f"must be positive, not {scale[0]}")
    return scale.astype(np.float32)


def for_each_row(scales: Array, n: int) -> Array:
    """Return one scale or N as float32 [N, 1]."""
    return np.broadcast_to(scales.reshape(-1, 1), (n, 1)).astype(np.float32)
