"""This script records the layers of every decoder that transformers builds, for `check_decoders.py`.

    python tests/benchmarks/record_decoders.py decoders.jsonl [MODEL_TYPE...]

It needs torch and transformers, but no GPU, weights or network: models are built on the meta device. Each is built with
its default config, then with sizes that all differ, and then once more for each switch or number, changed alone.
"""

import copy
import dataclasses
import json
import re
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

SIZES = {"num_hidden_layers": 8, "hidden_size": 1536, "num_attention_heads": 12, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 4352, "moe_intermediate_size": 704}
# These fields change no shape, so they are not worth a build.
NO_SHAPE = re.compile(
    r"token|drop|eps|init|rope_(?!head)|rotary|position|cache|tie_|bias|loss|^output_(att|hid|rou)|return_|summary"
    r"|scal|chunk_size_|_norm|norm_|^encoder_|^mask_|_group$|^vocab_size$|logits_to|pretraining|kernel|_conv$|fp32"
    r"|is_encoder_decoder|multiplier"
)
# These types cannot be built from their defaults alone.
INDEXER = {"indexer_budget": 2048, "indexer_compress_ratio": 4, "indexer_head_dim": 256}
INDEXER |= {"indexer_kv_heads": 1, "indexer_n_heads": 4}
ROPE = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
SMALL_VISION = {"vision_config": {"model_type": "siglip_vision_model", "num_attention_heads": 12}}
REQUIRED = {
    "qwen4_exp_text": INDEXER,
    "qwen4_exp": {"text_config": INDEXER},
    "cohere_compass_text": ROPE,
    "cohere_compass": {"text_config": ROPE},
    "aya_vision": SMALL_VISION,
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "hunyuan_vl": {"text_config": {"head_dim": 128}},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "dots1": {"n_routed_experts": 16, "n_shared_experts": 1, "num_experts_per_tok": 4},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4}},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True},
    "lfm2_moe": {"num_hidden_layers": 8, "layer_types": ["conv", "full_attention"] * 4},
}
# Published configs often state a rule, or use an older name, where transformers now saves a list.
OLDER_FIELDS = {
    "bamba": {"attn_layer_indices": [2, 5]},
    "bloom": {"n_embed": 1152},
    "cohere2_moe": {"first_k_dense_replace": 1, "prefix_dense_intermediate_size": 2304},
    "exaone4": {"sliding_window": 4096, "sliding_window_pattern": 2},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 4},
    "gemma3_text": {"sliding_window_pattern": 2},
    "gemma4_text": {"global_head_dim": 384, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 4, "num_local_experts": 0},
    "hunyuan_v1_moe": {"moe_topk": [2] * 8, "num_shared_expert": [1] * 8, "moe_intermediate_size": [4352] * 8},
    "kimi_linear": {
        "first_k_dense_replace": 0,
        "linear_attn_config": {
            "head_dim": 64,
            "num_heads": 8,
            "full_attn_layers": [4, 8],
            "kda_layers": [1, 2, 3, 5, 6, 7],
        },
    },
    "laguna": {"gating": "per-element", "num_attention_heads_per_layer": [12, 24] * 4},
    "lfm2": {"full_attn_idxs": [2, 5], "block_ff_dim": 6656},
    "llama": {"sliding_window": 4096, "hidden_act": "gelu"},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "minicpm5_moe": {"first_k_dense_replace": 0},
    "nemotron_h": {"hybrid_override_pattern": "M-M*M-M-"},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 4},
    "qwen3_moe": {"num_experts": 16, "mlp_only_layers": [0], "use_sliding_window": True, "max_window_layers": 8},
    "qwen3_next": {"full_attention_interval": 2},
}


def weights(model):
    """Return the shapes of each module's matrices, with the modules that repeat given once."""
    modules = defaultdict(dict)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
        if parameter.ndim >= 2 and "Embedding" not in owner and not re.match(r"Conv\dd", owner):
            parent, _, leaf = name.removesuffix(".weight").rpartition(".")
            modules[parent][leaf] = list(parameter.shape)[:: -1 if owner == "Conv1D" else 1]
    distinct = {json.dumps([re.sub(r"\.\d+", "", parent), shapes]) for parent, shapes in modules.items()}
    return [json.loads(each) for each in sorted(distinct)]


def attention(model):
    """Return each distinct head size, number of query heads for a KV head, and whether there are sinks."""
    modules = [each for each in model.modules() if hasattr(each, "head_dim") and hasattr(each, "num_key_value_groups")]
    return sorted(
        {(each.head_dim, each.num_key_value_groups, getattr(each, "sinks", None) is not None) for each in modules}
    )


def record(model_type, written):
    """Return the config as written and as transformers saves it, and the layers of its model."""
    config = CONFIG_MAPPING[model_type](**copy.deepcopy(written))
    saved = json.loads(config.to_json_string())
    auto = AutoModelForCausalLM if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForImageTextToText
    with torch.device("meta"):
        model = auto.from_config(config)
    if "text_config" in saved and model.get_decoder() is not model:
        model = torch.nn.ModuleDict({"model": model.get_decoder(), "lm_head": model.get_output_embeddings()})
    windows = None
    with suppress(Exception):  # some models have a cache of their own
        windows = sorted({getattr(layer, "sliding_window", 0) or 0 for layer in DynamicCache(config=config).layers})
    layers = {"weights": weights(model), "attention": attention(model), "windows": windows}
    return {"written": {"model_type": model_type, **written}, "saved": saved, **layers}


def declared(config_class):
    """Return the fields of a config class and their defaults."""
    fields = dataclasses.fields(config_class)
    return {field.name: field.default for field in fields if isinstance(field.default, int | float | str | None)}


def changes(config_class, resized):
    """Yield a change to each switch and whole number that may affect a shape."""
    types = {field.name: str(field.type) for field in dataclasses.fields(config_class)}
    for name, value in declared(config_class).items():
        if name not in resized and not NO_SHAPE.search(name):
            if "bool" in types[name]:
                yield {name: not value}
            elif type(value) is int:
                yield {name: value * 2 or 2}
                yield from [{name: 0}] if value and re.search("shared|dense|_experts$", name) else []
            elif value is None and re.search(r"(?<!\[)\bint\b", types[name]):
                yield {name: 4 if re.search("num|^n_|top", name) else 192}


def records(model_type):
    """Yield the records of one type. A variant that transformers refuses is left out."""
    config_class, required = CONFIG_MAPPING[model_type], REQUIRED.get(model_type, {})
    first = record(model_type, required)
    text_type = first["saved"].get("text_config", {}).get("model_type")
    text_class = type(config_class(**copy.deepcopy(required)).text_config) if text_type else config_class
    yield first | {"variant": "default", "declared": declared(text_class)}
    fields, names = declared(text_class), text_class.attribute_map
    sizes = {names.get(key, key): size for key, size in SIZES.items() if names.get(key, key) in fields}
    if text_type:
        with suppress(Exception):
            yield record(model_type, {"text_config": {"model_type": text_type, **sizes}}) | {"variant": "resized"}
        return
    with suppress(Exception):
        yield record(model_type, required | sizes) | {"variant": "resized"}
        older = [OLDER_FIELDS[model_type]] if model_type in OLDER_FIELDS else []
        for change in [*older, *changes(config_class, sizes)]:
            with suppress(Exception):
                yield record(model_type, required | sizes | change) | {"variant": json.dumps(change)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    with Path(sys.argv[1]).open("w", buffering=1) as out:
        for model_type in sys.argv[2:] or known:
            origin = {"type": model_type, "causal": model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
            try:
                for each in records(model_type):
                    print(json.dumps(origin | each), file=out)
            except Exception as error:
                print(json.dumps(origin | {"variant": "default", "error": repr(error)[:200]}), file=out)
