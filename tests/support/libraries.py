"""This helper has compressed-tensors and transformers quantise and save a model, and say what its weights stand for."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch


def compress(model, config_groups, folder, ignore=("lm_head",), shard_size="1GB"):
    """Round a transformers model to nearest in place and save it. Return each quantised layer's weight as float32."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    apply_quantization_config(model, QuantizationConfig(config_groups=config_groups, ignore=list(ignore)))
    weights = {}
    for name, layer in model.requires_grad_(False).named_modules():
        if not (scheme := getattr(layer, "quantization_scheme", None)):
            continue
        groups = _grouped(layer.weight, scheme.weights)
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        layer.weight_scale.copy_(scale), layer.weight_zero_point.copy_(zero)
        if hasattr(layer, "input_scale"):
            scale, zero = calculate_qparams(torch.tensor([-1.0]), torch.tensor([3.0]), scheme.input_activations)
            layer.input_scale.copy_(scale), layer.input_zero_point.copy_(zero)
        # In 16 bits, the division would pick other codes than it does here.
        layer.weight.data = layer.weight.float()
        weights[name] = fake_quantize(layer.weight, layer.weight_scale.float(), layer.weight_zero_point, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    compressor.update_config(folder)
    return weights


def _grouped(weight, settings):
    """Return the weights that share a scale along the last axis."""
    if settings.strategy == "block":
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 128, 0, -len(weight) % 128))
        return padded.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).flatten(2)
    if settings.strategy == "tensor":
        return weight.reshape(1, -1)
    return weight.unflatten(1, (-1, settings.group_size if "group" in settings.strategy else weight.shape[1]))


def quantize_to_fp8_blocks(tensors, folder, **options):
    """Save tensors as transformers quantises them, and return what it decodes from each matrix."""
    from safetensors.torch import save_file
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**options))
    stored = Fp8Quantize(quantizer).convert(tensors)
    Path(folder).mkdir()
    save_file(stored, Path(folder, "model.safetensors"))
    Path(folder, "config.json").write_text(json.dumps({"quantization_config": quantizer.quantization_config.to_dict()}))
    decode = Fp8Dequantize(quantizer)._dequantize_one
    return {name: decode(stored[name], stored[f"{name}_scale_inv"].float(), torch.float32) for name in tensors}
