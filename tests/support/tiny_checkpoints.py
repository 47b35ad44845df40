"""This helper writes a small model twice: in a quantised format, and in fp32 with the values that this stands for."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support import quantized
from support.checkpoints import random_mxfp4

_LAYERS = re.compile(r"(.*(?:_proj|\.w[123]))\.weight")


def _from_numpy(layer, scales):
    """Return a layer of support.quantized in torch, as [N, K], and made as small as a tiny model's."""
    tensors, config, matrix = layer
    tensors = {name: torch.from_numpy(np.ascontiguousarray(value)) for name, value in tensors.items()}
    return tensors | {scales: tensors[scales] / 8}, config, torch.from_numpy(matrix.T / 8)


def gptq(weight, rng, **options):
    return _from_numpy(quantized.gptq(rng, weight.shape[1], len(weight), group_size=64, **options), "scales")


def gptq_act_order(weight, rng):
    return gptq(weight, rng, desc_act=True)


def awq(weight, rng):
    return _from_numpy(quantized.awq(rng, weight.shape[1], len(weight)), "scales")


def exl2(weight, rng):
    groups = [(5, 64)] + [(4, 64)] * (weight.shape[1] // 64 - 1)
    tensors, config, matrix = _from_numpy(quantized.exl2(rng, groups, -(-len(weight) // 32) * 32), "q_scale_max")
    return tensors, config, matrix[: len(weight)]


def block_fp8(weight, rng):
    scales = torch.from_numpy(rng.uniform(0.001, 0.004, (len(weight) // 128, weight.shape[1] // 128))).float()
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    values = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return {"weight": values, "weight_scale_inv": scales}, config, values.float() * each


def _compressed(layout, weights, activations):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "format": layout, "quantization_status": "compressed"}
    return config | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def w4a16(weight, rng):
    scales = weight.unflatten(1, (-1, 128)).abs().amax(2).div(7).bfloat16()
    each = scales.float().repeat_interleave(128, 1)
    codes = (weight / each).round().clamp(-8, 7)
    packed = torch.from_numpy(quantized.stream((codes + 8).T.numpy(), 4).T.copy())
    scheme = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    tensors = {"weight_packed": packed, "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return tensors, _compressed("pack-quantized", scheme, None), codes * each


def w8a8(weight, rng):
    scales = weight.abs().amax(1, keepdim=True) / 127
    codes, scheme = (weight / scales).round(), {"num_bits": 8, "type": "int", "symmetric": True}
    activations = scheme | {"strategy": "token", "dynamic": True, "symmetric": False}
    config = _compressed("int-quantized", scheme | {"strategy": "channel"}, activations)
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, config, codes * scales


def static_fp8(weight, rng):
    scale = weight.abs().amax().view(1) / 448
    values = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    scheme = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
    tensors = {"weight": values, "weight_scale": scale, "input_scale": torch.tensor([0.05])}
    return tensors, _compressed("float-quantized", scheme, scheme), values.float() * scale


def mxfp4_experts(name, stacked, rng):
    """Return the tensors that gpt-oss has in place of one of [E, K, N], and what they stand for."""
    experts, k, n = stacked.shape
    blocks, scales, values = map(torch.from_numpy, random_mxfp4(rng, experts, n, k, exponents=(120, 122)))
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.mT


def write_checkpoint(model, layer_format, head=False):
    """Return the two folders. `layer_format` is a function of this module, or None for gpt-oss's MXFP4."""
    model.save_pretrained("exact")
    folder, rng = Path(shutil.copytree("exact", "quantized")), np.random.default_rng(0)
    exact, stored, settings = load_file("exact/model.safetensors"), {}, {"quant_method": "mxfp4"}
    if head:
        exact.setdefault("lm_head.weight", exact["model.embed_tokens.weight"])
    for name, tensor in exact.items():
        if layer_format is None and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            tensors, exact[name] = mxfp4_experts(name, tensor, rng)
        elif layer_format and (_LAYERS.fullmatch(name) or (head and name == "lm_head.weight")):
            parts, settings, exact[name] = layer_format(tensor.float(), rng)
            tensors = {name.removesuffix("weight") + last: value for last, value in parts.items()}
        else:
            tensors = {name: tensor}
        stored |= tensors
    save_file({name: each.float().contiguous() for name, each in exact.items()}, "exact/model.safetensors")
    (folder / "model.safetensors").unlink()
    save_file({name: each.contiguous() for name, each in stored.items()}, folder / "output.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    Path("exact/config.json").write_text(json.dumps(config | ({"tie_word_embeddings": False} if head else {})))
    return folder, Path("exact")
