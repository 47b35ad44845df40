"""This module finds a layer's format from its tensors and the config, and reads it."""

from dataclasses import replace

import numpy as np

from kernelctl.device.host_arrays import Array, encode
from kernelctl.kernels.checkpoints.awq import read_awq
from kernelctl.kernels.checkpoints.compressed_tensors import read_compressed, refuse_transforms
from kernelctl.kernels.checkpoints.exl2 import read_exl2
from kernelctl.kernels.checkpoints.fp8 import read_fp8
from kernelctl.kernels.checkpoints.gptq import read_gptq, with_layers_own
from kernelctl.kernels.checkpoints.layer_tensors import FLOATS, LayerTensors
from kernelctl.kernels.checkpoints.settings import Settings
from kernelctl.kernels.checkpoints.weights import AnyLayer, DenseWeight
from kernelctl.kernels.gemm_quant.mxfp4 import Mxfp4Layer
from kernelctl.kernels.gemm_quant.packing import Layer
from kernelctl.kernels.weight_tensors import LARGEST
from kernelctl.spec.dtypes import DTYPES

METHODS = ("gptq", "awq", "exl2", "compressed-tensors", "fp8", "mxfp4")
# The tensors that tell each format, with the one that holds its weights first.
_EXL2, _GPTQ_OR_AWQ = ("q_weight", "q_groups"), ("qweight", "qzeros")
_BLOCKS, _PACKED = ("weight_blocks", "weight_scales"), ("weight_packed", "weight_shape")
_SCALES = ("weight_scale", "weight_scale_inv")
# These models store these layers as [K, N].
_WITH_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder")
_CONV1D_LAYERS = (".c_attn", ".q_attn", ".c_fc", ".c_proj")


def main_tensor(tensors: LayerTensors) -> str:
    """Return the last name of the tensor that holds the layer's weights, or should."""
    formats = (_EXL2, _GPTQ_OR_AWQ, _BLOCKS, _PACKED)
    return next((names[0] for names in formats if any(map(tensors.has, names))), "weight")


def is_quantized(tensors: LayerTensors) -> bool:
    """Return whether a module has quantised weights, be they in a format that can be run or not."""
    if main_tensor(tensors) != "weight" or any(map(tensors.has, _SCALES)):
        return True
    return tensors.type_of("weight") not in (None, "F64", *FLOATS)


def read_layer(tensors: LayerTensors, dtype: str, n: int | None = None) -> AnyLayer:
    """Return a layer and its bias. `n` is the true number of columns, which EXL2 pads."""
    main = main_tensor(tensors)
    layer = _read_weights(tensors, main, dtype)
    stored, padding = layer.shape[0], 31 if main == "q_weight" else 0
    if n is not None and not (isinstance(n, int) and max(stored - padding, 1) <= n <= stored):
        raise tensors.error(main, f"has {stored} columns, which n={n!r} does not fit")
    bias = tensors.read("bias", FLOATS, [None]) if tensors.has("bias") else None
    if bias is not None and not (n or stored - padding) <= len(bias) <= stored:
        raise tensors.error("bias", f"must have shape [{n or stored}], not [{len(bias)}]")
    n = n or (stored if bias is None else len(bias))
    if isinstance(layer, Layer):
        layer = layer.columns(slice(n))
        _check_range(tensors, "scales" if main == "qweight" else "weight_scale", layer.scales, dtype)
    if bias is None:
        return layer
    _check_range(tensors, "bias", bias, dtype)
    return replace(layer, bias=bias[:n])


def _read_weights(tensors: LayerTensors, main: str, dtype: str) -> AnyLayer:
    if main == "q_weight":
        return read_exl2(tensors)
    if main == "weight_blocks":
        tensors.allow_only(*_BLOCKS)
        blocks, scales = (tensors.read(name, ["U8"], None) for name in _BLOCKS)
        return Mxfp4Layer.checked(tensors.full_name("weight_scales"), blocks, scales)
    settings = Settings(tensors.files.settings, tensors.full_name(main))
    refuse_transforms(settings)
    if not is_quantized(tensors):
        return _read_dense(tensors, dtype)
    if not settings.values:
        raise tensors.error(main, "needs quantize_config.json, or quantization_config in config.json")
    if main == "qweight":
        settings = with_layers_own(settings, tensors.layer)
        method = settings.get(["quant_method"], ["gptq", "awq"], "awq" if "zero_point" in settings.values else "gptq")
        settings.get(["pack_dtype"], ["int32"], "int32")
        return read_awq(tensors, settings) if method == "awq" else read_gptq(tensors, settings)
    method = settings.get(["quant_method"], ["compressed-tensors", "fp8"])
    return read_fp8(tensors, settings, dtype) if method == "fp8" else read_compressed(tensors, settings, dtype)


def _read_dense(tensors: LayerTensors, dtype: str) -> DenseWeight:
    values = tensors.read_as_stored("weight", FLOATS, [None, None])
    for name in tensors.keys:
        if name.startswith("weight_") or name == "pre_quant_scale":
            raise tensors.error(name, "cannot be run beside a weight that is not quantised")
    has_conv1d = any(section.get("model_type") in _WITH_CONV1D for section in tensors.files.sections)
    if has_conv1d and tensors.layer.endswith(_CONV1D_LAYERS):
        values = np.ascontiguousarray(values.T)
    if values.dtype.name == DTYPES[dtype].common_name:
        return DenseWeight(data=values.view(DTYPES[dtype].storage), dtype=dtype)
    values = values.astype(np.float32)
    _check_range(tensors, "weight", values, dtype)
    return DenseWeight(data=encode(values, DTYPES[dtype]), dtype=dtype)


def _check_range(tensors: LayerTensors, name: str, values: Array, dtype: str) -> None:
    if values.dtype != np.float16 and float(np.abs(values).max()) > LARGEST[dtype]:
        raise tensors.error(name, f"has a value too large for {dtype}")
