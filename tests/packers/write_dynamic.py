"""This script rewrites the folder `gptqmodel_dynamic`, in which GPTQModel gives each layer settings of its own.

Run it in the environment of write_layers.py. digests.json there is as that script's, for each quantised layer.
"""

import hashlib
import json
from pathlib import Path

import torch
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization.quantizer import Quantizer
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file

# The exclusion comes last here and still wins. Of the rest, the first that matches does.
DYNAMIC = {
    r"+:.*\.0\..*gate": {"bits": 8, "group_size": 64},
    r".*(gate|up)_proj": {"bits": 2, "sym": False},
    r"+:.*o_proj": {"bits": 3, "group_size": -1},
    r"+:mlp": {"bits": 8},  # a pattern must match from the start of the name
    r"-:.*\.1\..*up_proj": {},
}


def quantize(layers, folder):
    """Round linear layers to nearest and save them. Return each quantised one's weight, as fp16 [N, K]."""
    config = QuantizeConfig(bits=4, group_size=32, sym=True, desc_act=False, dynamic=DYNAMIC, offload_to_disk=False)
    tensors, weights = {}, {}
    for name, layer in layers.items():
        layer = layer.half().requires_grad_(False)
        if (own := config.dynamic_get(name)) is not False:
            bits, group, sym = ((own or {}).get(key, getattr(config, key)) for key in ("bits", "group_size", "sym"))
            (n, k), quantizer = layer.weight.shape, Quantizer(QuantizeConfig(bits=bits, sym=sym))
            groups = layer.weight.float().view(-1, k if group == -1 else group)
            quantizer.configure(perchannel=True)
            quantizer.find_params(groups, weight=True)
            quantizer.scale = quantizer.scale.half().float()
            linear, layer = layer.float(), TorchLinear(bits, group, sym, False, k, n)
            weights[name] = linear.weight.copy_(quantizer.quantize(groups).view(n, k)).half()
            rows = (torch.arange(k) // groups.shape[1]).int()
            layer.pack_original(linear, quantizer.scale.view(n, -1), quantizer.zero.view(n, -1), rows)
            convert_gptq_v2_to_v1_format_module(layer, config)
        tensors |= {f"{name}.{key}": value.contiguous() for key, value in layer.state_dict().items()}
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, Path(folder, "model.safetensors"))
    config.meta_set_versionable("quantizer", ["gptqmodel:7.7.0"])
    config.save_pretrained(str(folder))
    return weights


if __name__ == "__main__":
    torch.manual_seed(0)
    here = Path(__file__).parent / "gptqmodel_dynamic"
    kinds = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "self_attn.o_proj")
    names = [f"model.layers.{index}.{kind}" for index in range(2) for kind in kinds]
    found = quantize({name: torch.nn.Linear(64, 32, bias=False) for name in names}, here)
    digests = {name: hashlib.sha256((w.T + 0).contiguous().numpy().tobytes()).hexdigest() for name, w in found.items()}
    (here / "digests.json").write_text(json.dumps(digests, indent=2) + "\n")
