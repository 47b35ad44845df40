"""This module derives the projections of the layers that replace attention: Mamba, gated delta nets, convolutions."""

from kernelctl.adopt.models import traits
from kernelctl.adopt.models.config import HuggingFaceConfig
from kernelctl.adopt.models.layers import UNREAD, Layer, Linear, Uncovered, per_rank, per_rank_or_copied


def recurrent_layers(config: HuggingFaceConfig, tp: int) -> list[Layer]:
    """Return the layers of the kind of linear attention that the config has fields for."""
    if "linear_num_value_heads" in config:
        return [*_gated_delta_net(config, tp), Uncovered("the gated delta rule", "no built-in kernel")]
    if "linear_num_heads" in config:
        return [*_kimi_delta_attention(config, tp), Uncovered("the gated delta rule", "no built-in kernel")]
    if config.model_type in traits.LIGHTNING_ATTENTION:
        return [*_lightning_attention(config, tp), Uncovered("lightning attention", "no built-in kernel")]
    if "state_size" in config:
        return [*_mamba(config, tp), Uncovered("Mamba's scan", "no built-in kernel")]
    return [Uncovered("linear attention", UNREAD)]


def convolution_layers(config: HuggingFaceConfig, tp: int) -> list[Layer]:
    """Return the layers of a gated short convolution."""
    hidden, width = config.size("hidden_size"), per_rank(config, "hidden_size", tp)
    return [
        Linear("conv in_proj", 3 * width, hidden, width),
        Linear("conv out_proj", hidden, width, width),
        Uncovered("the short convolution", "no built-in kernel"),
    ]


def _gated_delta_net(config: HuggingFaceConfig, tp: int) -> list[Linear]:
    hidden, value_heads = config.size("hidden_size"), per_rank(config, "linear_num_value_heads", tp)
    keys = per_rank(config, "linear_num_key_heads", tp) * config.size("linear_key_head_dim")
    values = value_heads * config.size("linear_value_head_dim")
    return [
        Linear("linear attention in_proj_qkvz", 2 * keys + 2 * values, hidden, keys),
        Linear("linear attention in_proj_ba", 2 * value_heads, hidden, quantizable=False),
        Linear("linear attention out_proj", hidden, values, values),
    ]


def _kimi_delta_attention(config: HuggingFaceConfig, tp: int) -> list[Linear]:
    hidden, size = config.size("hidden_size"), config.size("linear_head_dim")
    heads = per_rank(config, "linear_num_heads", tp)
    width = heads * size
    gates = [Linear("linear attention f_a, g_a", size, hidden), Linear("linear attention f_b, g_b", width, size, width)]
    if config.model_type in traits.FULL_RANK_DELTA_GATES:
        gates = [Linear("linear attention f_proj, g_proj", width, hidden, width)]
    return [
        Linear("linear attention qkv_proj", 3 * width, hidden, width),
        Linear("linear attention b_proj", heads, hidden, quantizable=False),
        *gates,
        Linear("linear attention o_proj", hidden, width, width),
    ]


def _lightning_attention(config: HuggingFaceConfig, tp: int) -> list[Linear]:
    hidden, heads = config.size("hidden_size"), per_rank(config, "num_attention_heads", tp)
    width = heads * config.size("head_dim", hidden // (heads * tp) or None)
    return [
        Linear("linear attention qkv_proj", 3 * width, hidden, width),
        Linear("linear attention output_gate", width, hidden, width),
        Linear("linear attention out_proj", hidden, width, width),
    ]


def _mamba(config: HuggingFaceConfig, tp: int) -> list[Linear]:
    """Return the projections of Mamba 2 if the config has groups, and otherwise those of Mamba."""
    hidden, state = config.size("hidden_size"), config.size("state_size")
    if "mamba_head_dim" in config:
        whole = config.size("mamba_num_heads") * config.size("mamba_head_dim")
    elif config.model_type in traits.NO_MLP and "intermediate_size" in config and "mamba_n_groups" not in config:
        whole = config.size("intermediate_size")
    else:
        whole = config.size("mamba_d_ssm", 0) or config.size("mamba_expand") * hidden
    width = per_rank(config, "hidden_size", tp, whole)
    out_proj = Linear("mamba out_proj", hidden, width, width)
    if "mamba_n_groups" in config:
        heads = per_rank(config, "mamba_num_heads" if "mamba_num_heads" in config else "num_attention_heads", tp)
        groups = per_rank_or_copied(config, "mamba_n_groups", tp, config.size("mamba_n_groups"))
        return [Linear("mamba in_proj", 2 * width + 2 * groups * state + heads, hidden, width), out_proj]
    rank = -(-hidden // 16) if config["time_step_rank"].value in (None, "auto") else config.size("time_step_rank")
    return [
        Linear("mamba in_proj", 2 * width, hidden, width),
        Linear("mamba x_proj", rank + 2 * state, width, width),
        Linear("mamba dt_proj", width, rank, width),
        out_proj,
    ]
