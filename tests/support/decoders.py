"""This module compares the layers derived from a config with those recorded from transformers' model."""

import re

from kernelctl.adopt.models.config import nested_configs
from kernelctl.adopt.models.decoder import decoder_layers
from kernelctl.adopt.models.layers import UNREAD, Attention, Linear, Uncovered
from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue

# An engine runs the matrices of one module that match one of these as a single GEMM.
FUSED = [
    r"q_a_proj|kv_a_proj_with_mqa",
    r"[qkv]_proj|q_gate_proj|query|key|value|(query|key|value)_proj|W[qkv]|[qkv]_lin|project_[qkv]",
    r"gate_proj|up_proj|w[13]|w_[01]",
]
FUSED_IN_DELTA_NET = [r"in_proj_(qkv|z)|[qkvg]_proj", r"in_proj_[ab]|[ab]_proj"]
NOT_A_GEMM = re.compile(r"bias|A_log|norm(\.scale)?$|time_mix|mask_emb")
OTHER_MODALITY = re.compile(r"vision|visual|audio|image|img_|multi_modal|pooler")
# Llama ignores a stray window that the cache follows, GPT-Neo's is only in its mask, and the others have no cache.
WINDOW_UNLIKE_CACHE = ("llama", "gpt_neo", "gemma4_assistant", "gemma4_unified_assistant")


def gemms(weights):
    """Return the name of each GEMM of the recorded modules, by its shape. Experts are stored either way round."""
    modules = []
    for parent, shapes in weights:
        if re.search(r"\.[qkv]_proj$", parent) and "linear" in shapes:  # a wrapper around one projection
            parent, leaf = parent.rsplit(".", 1)
            if modules and modules[-1][0] == parent:
                modules[-1][1][leaf] = shapes["linear"]
                continue
            shapes = {leaf: shapes["linear"]}
        modules.insert(0 if "linear" in shapes else len(modules), (parent, dict(shapes)))
    found = {}
    for parent, shapes in modules:
        if "v1" in shapes:  # DBRX stacks its experts' rows, and its router tells how many there are
            count = next(each["layer"][0] for name, each in modules if name.endswith("router"))
            rows, k = shapes["v1"]
            shapes = {"gate_up": [count, 2 * rows // count, k], "down": [count, k, rows // count]}
        if parent.endswith("shared_experts") and len(shapes.get("down_proj", [])) == 3:  # these sum to one wide MLP
            count, n, k = shapes["down_proj"]
            shapes = {"gate_up": [2 * count * k, n], "down": [n, count * k]}
        for pattern in FUSED_IN_DELTA_NET if parent.endswith("linear_attn") else FUSED:
            parts = [leaf for leaf in shapes if re.fullmatch(pattern, leaf)]
            if len(parts) > 1 and len({shapes[leaf][-1] for leaf in parts}) == 1:
                *experts, _, k = shapes[parts[0]]
                shapes["+".join(parts)] = [*experts, sum(shapes.pop(leaf)[-2] for leaf in parts), k]
        for leaf, shape in shapes.items():
            name = f"{parent}.{leaf}"
            if all(shape) and not NOT_A_GEMM.search(name) and not OTHER_MODALITY.search(name):
                found[(shape[0], *sorted(shape[1:]))] = name
    return found


def compare(config, recorded):
    """Return "match", "listed", "refused" or "wrong", and the details.

    A model is "listed" if it says that some layers are not worked out, and every layer that it does give is right.
    """
    try:
        configs = nested_configs(DocValue(config, "config"))
        layers = decoder_layers(configs[0])
    except InputError as error:
        return "refused", str(error)
    real = gemms(recorded["weights"])
    derived = {
        (each.experts, *sorted((each.n, each.k))) if each.experts else (each.n, each.k): each.name
        for each in layers
        if isinstance(each, Linear)
    }
    notes = [each.name for each in layers if isinstance(each, Uncovered) and each.reason == UNREAD]
    missing = [f"{name} {shape}" for shape, name in real.items() if shape not in derived]
    faults = [f"invents {name} {shape}" for shape, name in derived.items() if shape not in real]
    # Prediction layers and other modalities are never among the recorded layers, so they excuse nothing.
    if not [note for note in notes if not re.search("multi-token|vision|audio", note)]:
        faults += [f"misses {each}" for each in missing]
    faults += attention_faults(layers, recorded)
    if faults:
        return "wrong", "; ".join(faults)
    return ("listed", f"{'; '.join(notes)} <- {', '.join(missing)}") if missing else ("match", "")


def attention_faults(layers, recorded):
    """Return how the heads, sinks and windows differ from those of the model's modules and cache."""
    derived = [each for each in layers if isinstance(each, Attention)]
    is_complete = not any(isinstance(each, Uncovered) and "attention" in each.name for each in layers)
    heads = {(each.head_size, each.heads // each.kv_heads, each.sinks) for each in derived}
    windows = {each.window or each.chunk for each in derived}
    real_heads, real_windows = set(map(tuple, recorded["attention"])), set(recorded["windows"] or [])
    faults = []
    if real_heads and not heads <= real_heads:
        faults.append(f"has heads {heads}, not {real_heads}")
    if (
        recorded["type"] not in WINDOW_UNLIKE_CACHE
        and real_windows
        and (not windows <= real_windows or (is_complete and real_windows - windows - {0}))
    ):
        faults.append(f"has windows {windows}, not {real_windows}")
    return faults
