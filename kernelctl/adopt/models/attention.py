"""This module derives the projections and the decode attention of one attention layer."""

from kernelctl.adopt.models import traits
from kernelctl.adopt.models.config import HuggingFaceConfig
from kernelctl.adopt.models.layers import UNREAD, Attention, Layer, Linear, Uncovered, per_rank, per_rank_or_copied
from kernelctl.wording import counted


def attention_layers(config: HuggingFaceConfig, kind: str, tp: int) -> list[Layer]:
    """Return the layers of attention whose `kind` is full, sliding, chunked or indexed."""
    keys = ["num_attention_heads_per_layer"]
    if kind == "sliding" and not config["per_layer_config"].value:
        config = config.with_sliding_fields()
        keys.append("num_sliding_attention_heads")
    heads = per_rank(config, next((key for key in keys if key in config), "num_attention_heads"), tp)
    if config.size("kv_lora_rank", 0):
        return _latent_attention(config, kind, heads, tp)
    return _grouped_attention(config, kind, heads, tp)


def shares_kv(config: HuggingFaceConfig) -> bool:
    """Return whether the layer reads an earlier layer's KV cache, and so projects only queries."""
    if "kv_source_layers" in config:
        return config.size("kv_source_layers", 0) != config.layer
    shared = config.size("num_kv_shared_layers", 0)
    return shared > 0 and config.layer >= config.size("num_hidden_layers") - shared


def _grouped_attention(config: HuggingFaceConfig, kind: str, heads: int, tp: int) -> list[Layer]:
    hidden, model_type = config.size("hidden_size"), config.model_type
    all_kv = _kv_heads(config, kind, heads * tp)
    if heads * tp % all_kv:
        raise config["num_key_value_heads"].error(f"{all_kv} does not divide the {counted(heads * tp, 'query head')}")
    kv_heads = per_rank_or_copied(config, "num_key_value_heads", tp, all_kv)
    size = config.size("head_dim", 0) or hidden // (heads * tp)
    if not size:
        raise config["num_attention_heads"].error(f"{heads * tp} heads are more than the hidden size of {hidden}")
    if kind == "full" and "per_layer_config" not in config:
        size = config.size("global_head_dim", size)
    value_size = config.size("v_head_dim", 0) or size

    queries = heads * size * (2 if model_type in traits.GATE_IN_QUERY or config.flag("attn_output_gate") else 1)
    keys_are_values = kind == "full" and config.flag("attention_k_eq_v")
    keys_values = 0 if shares_kv(config) else kv_heads * (size if keys_are_values else size + value_size)
    layers: list[Layer] = [
        Linear("qkv_proj" if keys_values else "q_proj", queries + keys_values, hidden, kv_heads * size),
        Linear("o_proj", hidden, heads * value_size, heads * value_size),
        *_output_gate(config, heads, value_size),
    ]
    if kind == "indexed":
        reason = "no built-in kernel for sparse attention"
        return [*layers, Uncovered("the indexer", UNREAD), Uncovered("decode attention", reason)]
    if value_size != size:
        return [
            *layers,
            Uncovered("decode attention", f"no built-in kernel for keys of {size}, values of {value_size}"),
        ]
    if config.flag("alibi") or model_type in traits.BIASED_SCORES:
        return [*layers, Uncovered("decode attention", "no built-in kernel adds a bias, such as ALiBi, to the scores")]
    if config["use_bidirectional_attention"].value in (True, "all"):
        return [*layers, Uncovered("decode attention", "the model's attention is bidirectional")]
    window = config.size("sliding_window", 0) or config.size("local_attention", 0) // 2
    attention = Attention(
        heads,
        kv_heads,
        size,
        window=window if kind == "sliding" else 0,
        chunk=config.size("attention_chunk_size", 0) if kind == "chunked" else 0,
        sinks=model_type in traits.SINKS or (kind == "sliding" and model_type in traits.WIDER_SLIDING_LAYERS),
        capped=bool(config["attn_logit_softcapping"].value),
    )
    return [*layers, attention]


def _kv_heads(config: HuggingFaceConfig, kind: str, heads: int) -> int:
    """Return the layer's number of KV heads over all ranks."""
    if "multi_query" in config and not config.flag("new_decoder_architecture"):
        return 1 if config.flag("multi_query") else heads
    count = config.size("num_key_value_heads", heads)
    if kind == "full" and config.flag("attention_k_eq_v") and "per_layer_config" not in config:
        return config.size("num_global_key_value_heads", count)
    is_wider = kind == "sliding" and config.model_type in traits.WIDER_SLIDING_LAYERS
    return count * 2 if is_wider and "swa_num_key_value_heads" not in config else count


def _output_gate(config: HuggingFaceConfig, heads: int, value_size: int) -> list[Layer]:
    """Return the projection that gates the attention's output, if there is one."""
    stated = config["use_attention_gate"].value
    if config.model_type in traits.GATE_PER_HEAD or stated in (True, "per-head"):
        return [Linear("attention gate", heads, config.size("hidden_size"), quantizable=False)]
    if config.model_type in traits.GATE_PER_OUTPUT or stated or (stated is False and config.model_type == "laguna"):
        return [Linear("attention gate", heads * value_size, config.size("hidden_size"), heads * value_size)]
    return []


def _latent_attention(config: HuggingFaceConfig, kind: str, heads: int, tp: int) -> list[Layer]:
    """Return the projections of multi-head latent attention, and of its indexer, which every rank holds whole."""
    hidden = config.size("hidden_size")
    plain, rotary = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim", 0)
    value = config.size("v_head_dim", hidden // (heads * tp) or None)
    if "no_rope_layers" in config and not config.size("no_rope_layers", 0):  # despite the name, 1 means with RoPE
        plain, rotary = plain + rotary, 0
    q_rank, kv_rank = config.size("q_lora_rank", 0), config.size("kv_lora_rank")
    queries, keys_values = heads * (plain + rotary), heads * (plain + value)
    layers: list[Layer] = [
        Linear("q_a_proj with kv_a_proj" if q_rank else "kv_a_proj", q_rank + kv_rank + rotary, hidden),
        Linear("q_b_proj" if q_rank else "q_proj", queries, q_rank or hidden, queries),
        Linear("kv_b_proj", keys_values, kv_rank, keys_values),
        Linear("o_proj", hidden, heads * value, heads * value),
        *_output_gate(config, heads, value),
    ]
    if config.model_type in traits.GATED_LATENT_QUERY:
        layers[1] = Uncovered("the gated query projection", UNREAD)
    if "index_n_heads" in config and kind != "sliding":
        index_heads, index_size = config.size("index_n_heads"), config.size("index_head_dim")
        layers += [
            Linear("indexer wq_b", index_heads * index_size, q_rank or hidden),
            Linear("indexer wk", index_size, hidden),
            Linear("indexer weights_proj", index_heads, hidden, quantizable=False),
        ]
    return [*layers, Uncovered("decode attention", "no built-in kernel for multi-head latent attention")]
