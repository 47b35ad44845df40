"""This module derives the linear layers of one dense MLP or mixture of experts."""

from dataclasses import replace

from kernelctl.adopt.models import traits
from kernelctl.adopt.models.attention import shares_kv
from kernelctl.adopt.models.config import HuggingFaceConfig
from kernelctl.adopt.models.experts import expert_layer, routing
from kernelctl.adopt.models.layers import UNREAD, Layer, Linear, Uncovered, per_rank
from kernelctl.wording import counted

_UNGATED_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "relu2", "xielu")


def is_gated(config: HuggingFaceConfig) -> bool:
    """Return whether the MLP has a gate. For a type that transformers does not know, the activation decides."""
    if config.defaults:
        return config.model_type not in traits.UNGATED_MLP
    return config["hidden_act"].value not in _UNGATED_ACTIVATIONS


def dense_layers(config: HuggingFaceConfig, tp: int) -> list[Layer]:
    """Return the layers of a dense MLP."""
    hidden = config.size("hidden_size")
    key = "dense_intermediate_size" if "dense_intermediate_size" in config else "intermediate_size"
    if config.model_type in traits.SHARED_EXPERT_ALWAYS:
        key = "shared_expert_intermediate_size"
    width = config.size(key, None if is_gated(config) else hidden * config.size("intermediate_multiple_size", 4))
    if config.model_type in traits.DOUBLED_MLP_WIDTH:
        width //= 2
    if config.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if "block_ffn_dim_multiplier" in config:
            width = int(config["block_ffn_dim_multiplier"].number() * width)
            width += -width % config.size("block_multiple_of")
    if config.flag("use_double_wide_mlp") and shares_kv(config):
        width *= 2
    if width < 1:
        raise config[key].error("leaves the MLP no width")
    return _mlp(config, "", hidden, per_rank(config, key, tp, width))


def expert_layers(config: HuggingFaceConfig, tp: int, expert_parallel: bool) -> list[Layer]:
    """Return the layers of the shared experts, the router and the routed experts."""
    if config.model_type in traits.EXPERTS_BY_MODALITY:
        config = replace(config, layer=0)
    hidden, experts, top_k = config.size("hidden_size"), config.size("num_experts"), config.size("num_experts_per_tok")
    choices = experts + config.size("zero_expert_num", 0)  # a zero expert passes its token through
    if top_k > choices:
        raise config["num_experts_per_tok"].error(f"{top_k} is more than the {counted(choices, 'expert')}")
    key = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
    layers = _shared_experts(config, key, tp)
    if config.model_type in traits.OTHER_ROUTER:
        layers.append(Uncovered("the router", UNREAD))
    else:
        layers.append(Linear("router", choices, hidden, quantizable=False))
    if latent := config.size("moe_latent_size", 0):
        layers += [Linear("to the experts", latent, hidden), Linear("from the experts", hidden, latent)]
    held = per_rank(config, "num_experts", tp) if expert_parallel else experts
    width = config.size(key) if expert_parallel else per_rank(config, key, tp)
    layers += _mlp(config, "expert ", latent or hidden, width, held, (top_k, choices))
    fused = expert_layer(config, held, choices, top_k, latent or hidden, width, is_gated(config))
    return [*layers, routing(config, choices, top_k), fused]


def _shared_experts(config: HuggingFaceConfig, width_key: str, tp: int) -> list[Layer]:
    hidden, key = config.size("hidden_size"), "shared_expert_intermediate_size"
    if key in config:
        width = config.size(key, 0)
    else:
        count = 1 if config.model_type in traits.ONE_SHARED_EXPERT else config.size("n_shared_experts", 0)
        key, width = width_key, count * config.size(width_key)
    layers = _mlp(config, "shared ", hidden, per_rank(config, key, tp, width)) if width else []
    if config.model_type in traits.SHARED_EXPERT_GATE:
        layers.append(Linear("shared expert gate", 1, hidden, quantizable=False))
    return layers


def _mlp(
    config: HuggingFaceConfig, prefix: str, hidden: int, width: int, experts: int = 0, share: tuple[int, int] = (1, 1)
) -> list[Layer]:
    name, outputs = ("gate_up_proj", 2 * width) if is_gated(config) else ("up_proj", width)
    return [
        Linear(prefix + name, outputs, hidden, width, experts=experts, token_share=share),
        Linear(prefix + "down_proj", hidden, width, width, experts=experts, token_share=share),
    ]
