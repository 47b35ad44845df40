"""This module works out what each layer of a model is, from a list in the config or from the rule that it states."""

from kernelctl.adopt.models import traits
from kernelctl.adopt.models.config import MAX_LAYERS, HuggingFaceConfig
from kernelctl.adopt.models.fields import NAMES

_SYNONYMS = {"attention": "full", "global": "full", "local": "sliding", "mamba": "linear", "recurrent": "linear"}
_SYNONYMS |= {"deepseek_sparse": "indexed"}
_LETTERS = {"M": "linear", "*": "full", "-": "mlp", "E": "moe"}
_SPARSE_RULES = ("first_k_dense_replace", "mlp_only_layers", "decoder_sparse_step", "expert_layer_period")


def layer_count(config: HuggingFaceConfig) -> int:
    """Return the number of layers."""
    listed = len(config["layer_types"].elements())
    if "hybrid_override_pattern" in config:
        listed = len(config["hybrid_override_pattern"].text())
    count = config.size("num_hidden_layers", listed or len(config.defaults.get("usual_layer_types", [])) or None)
    if count > MAX_LAYERS:
        raise config["num_hidden_layers"].expected(f"at most {MAX_LAYERS} layers")
    return count


def layer_kind(config: HuggingFaceConfig) -> str:
    """Return how the layer mixes tokens, such as "full", "sliding" or "linear", or "mlp" or "moe" if it does not."""
    kind = _stated_kind(config).removesuffix("_attention")
    if kind == "attention" and "block_types" in config.item.pairs() | config.defaults:
        return "sliding"
    return _SYNONYMS.get(kind, kind)


def _stated_kind(config: HuggingFaceConfig) -> str:
    layer = config.layer
    if config["layer_types"].elements():
        return config.of_layer("layer_types").text()
    if "hybrid_override_pattern" in config:
        pattern = config["hybrid_override_pattern"].text()
        return _LETTERS.get(letter := pattern[layer % len(pattern)], letter)
    if "attn_layer_period" in config:
        return "full" if layer % config.size("attn_layer_period") == config.size("attn_layer_offset", 0) else "linear"
    if "attn_layer_indices" in config:
        return "full" if config.lists_layer("attn_layer_indices") else "linear" if "state_size" in config else "conv"
    if "full_attention_interval" in config:
        return "linear" if (layer + 1) % config.size("full_attention_interval") else "full"
    if config.model_type in traits.MAMBA_BY_DEFAULT:
        return "linear"
    usual: list[str] = config.defaults.get("usual_layer_types", [])
    if "use_sliding_window" in config and not config.flag("use_sliding_window"):
        return "full"
    if config.model_type in traits.SOME_LAYERS_SLIDE:
        return "full" if layer % 2 else "sliding"
    if _is_honoured(config, "max_window_layers") and "max_window_layers" in config:
        return "sliding" if layer >= config.size("max_window_layers", 0) else "full"
    if isinstance(config["sliding_window_pattern"].value, int):
        return "sliding" if (layer + 1) % config.size("sliding_window_pattern") else "full"
    if "global_head_dim" in config and layer == layer_count(config) - 1:
        return "full"
    if usual:
        return usual[layer % len(usual)]
    return "sliding" if _is_honoured(config, "sliding_window") else "full"


def _is_honoured(config: HuggingFaceConfig, key: str) -> bool:
    """Return whether the model's type reads a field. Configs often carry another type's window, which has no effect."""
    return not config.defaults or key in config.defaults


def has_experts(config: HuggingFaceConfig) -> bool:
    """Return whether the layer's MLP is a mixture of experts."""
    layer = config.layer
    if "num_experts" not in config or not config.flag("enable_moe_block", True) or "is_moe" in config:
        return False
    is_mixture = any(name in config.defaults for name in NAMES["num_experts"])
    if (not is_mixture or config.model_type in traits.EXPERTS_OPTIONAL) and config.size("num_experts", 0) < 2:
        return False
    if config["mlp_layer_types"].elements():
        return config.of_layer("mlp_layer_types").text() != "dense"
    if isinstance(config["moe_layers"].value, list):
        return config.lists_layer("moe_layers")
    if isinstance(config["moe_layer_freq"].value, list):
        return bool(config.size("moe_layer_freq", 0))
    if not any(key in config for key in _SPARSE_RULES):
        return layer >= int(config.defaults.get("usual_dense_layers", 0))
    last = config["moe_layer_end_index"].integer(-1) if "moe_layer_end_index" in config else -1
    return (
        config.size("first_k_dense_replace", 0) <= layer <= (layer if last < 0 else last)
        and not config.lists_layer("mlp_only_layers")
        and (layer + 1) % config.size("decoder_sparse_step", 1) == 0
        and layer % config.size("moe_layer_freq", 1) == 0
        and layer % config.size("expert_layer_period", 1) == config.size("expert_layer_offset", 0)
    )
