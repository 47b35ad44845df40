"""This script reads every linear layer of a published model, as it is and as the formats' own libraries quantise it.

Run it in the environment of write_layers.py, with compressed-tensors and kernelctl[checkpoints,hub] too.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import write_dynamic
from transformers import AutoModelForCausalLM

from kernelctl import ops

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import libraries
from support.checkpoints import matrix_of

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS = {preset: {preset: ["Linear"]} for preset in ("W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16")}
GROUPS["8 bits by channel"] = {"a": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}}
# Groups of 64 fit the default model, whose hidden size is 576.
GROUPS["two groups of 4 bits"] = {
    name: {"targets": [target], "weights": {"num_bits": 4, "strategy": "group", "group_size": size, "symmetric": sym}}
    for name, target, size, sym in [("a", "Linear", 64, True), ("b", "re:.*down_proj", 128, False)]
}


def load():
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).requires_grad_(False)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    del layers["lm_head"]  # it may be tied to the embedding, and then is not stored
    return model, layers


def check(title, source, weights, dtype="bf16"):
    checkpoint, rounding = ops.Checkpoint(source), "f2" if dtype == "f16" else "f4"
    for name, want in weights.items():
        assert np.array_equal(matrix_of(checkpoint.read(name, dtype=dtype)).astype(rounding), want.float()), name
    print(f"{title}: {len(weights)} layers are equal", flush=True)


check("as published", NAME, {name: layer.weight for name, layer in load()[1].items()})
for title, groups in GROUPS.items():
    with tempfile.TemporaryDirectory() as folder:
        check(title, folder, libraries.compress(load()[0], groups, folder, shard_size="60MB"))
with tempfile.TemporaryDirectory() as folder:
    check("GPTQModel with per-layer settings", folder, write_dynamic.quantize(load()[1], folder), "f16")
