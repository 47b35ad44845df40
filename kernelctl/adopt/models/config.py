"""This module derives a transformer's layers from its Hugging Face config, for one rank of tensor parallelism."""

from dataclasses import dataclass

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3")
_EXPERT_COUNTS = {"mixtral": "num_local_experts", "qwen2_moe": "num_experts", "qwen3_moe": "num_experts"}


@dataclass(frozen=True)
class Linear:
    """This is a linear layer with `k` inputs and `n` outputs on one rank."""

    name: str
    n: int
    k: int
    shard_size: int | None = None  # the smallest extent that splitting the layer among the ranks leaves on each
    quantizable: bool = True
    per_request: bool = False  # it sees one row of each request, not every token
    experts: int = 0  # how many experts this rank holds
    token_share: tuple[int, int] = (1, 1)  # the fraction of the tokens that one expert sees


@dataclass(frozen=True)
class Attention:
    """This is one kind of attention layer on one rank."""

    heads: int
    kv_heads: int
    head_size: int
    window: int | None


class HuggingFaceConfig:
    """This reads the values of a `config.json`. A null counts as absent, as it does in transformers."""

    def __init__(self, item: DocValue) -> None:
        self.item, self._values = item, {key: value for key, value in item.pairs().items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getitem__(self, key: str) -> DocValue:
        return self.item.child(key, self._values.get(key))

    def size(self, key: str, default: int | None = None) -> int:
        """Return a positive whole number, or `default` if the key is absent. Zero is allowed if it is the default."""
        if key in self or default is None:
            return self[key].integer(0 if default == 0 else 1)
        return default

    def flag(self, key: str, default: bool) -> bool:
        return self[key].flag() if key in self else default


class ModelLayers:
    """These are the distinct linear and attention layers that one rank of a model holds."""

    def __init__(self, config: HuggingFaceConfig, tp: int, expert_parallel: bool) -> None:
        self._config, self._tp = config, tp
        self.family = config["model_type"].text().lower()
        if self.family not in FAMILIES:
            raise config["model_type"].expected(f"one of {', '.join(FAMILIES)}")
        self._hidden = config.size("hidden_size")
        self.attention: list[Attention] = []
        self.has_latent_attention = self.family.startswith("deepseek")
        self.linears = self._latent_attention() if self.has_latent_attention else self._grouped_attention()
        self.linears += self._feed_forward(expert_parallel)
        vocabulary = -(-config.size("vocab_size") // tp)
        self.linears.append(Linear("lm_head", vocabulary, self._hidden, quantizable=False, per_request=True))

    def _per_rank(self, key: str, size: int | None = None) -> int:
        """Return one rank's part of `size`, or of the key's value. An uneven split is an error that names the key."""
        size = size or self._config.size(key)
        if size % self._tp:
            raise self._config[key].error(f"{size} cannot be split among {self._tp} ranks")
        return size // self._tp

    def _grouped_attention(self) -> list[Linear]:
        """Return the projections of grouped-query attention, and set `attention`."""
        config = self._config
        all_heads, heads = config.size("num_attention_heads"), self._per_rank("num_attention_heads")
        all_kv = config.size("num_key_value_heads", all_heads)
        if all_heads % all_kv:
            raise config["num_key_value_heads"].error(f"{all_kv} does not divide the {all_heads} query heads")
        # KV heads are replicated where there are fewer of them than ranks.
        kv_heads = 1 if self._tp % all_kv == 0 else self._per_rank("num_key_value_heads", all_kv)
        size = config.size("head_dim", 128 if self.family == "qwen3" else self._hidden // all_heads)
        self.attention = [Attention(heads, kv_heads, size, window) for window in self._windows()]
        return [
            Linear("qkv_proj", (heads + 2 * kv_heads) * size, self._hidden, kv_heads * size),
            Linear("o_proj", self._hidden, heads * size, heads * size),
        ]

    def _windows(self) -> list[int | None]:
        """Return the sliding window, or None, of each kind of layer. Qwen states a window even if it uses none."""
        config, is_qwen = self._config, self.family.startswith("qwen")
        if (
            "sliding_window" not in config
            or self.family == "llama"
            or not config.flag("use_sliding_window", not is_qwen)
        ):
            return [None]
        window = config.size("sliding_window")
        if kinds := [kind.text() for kind in config["layer_types"].elements()]:
            return [window if kind == "sliding_attention" else None for kind in dict.fromkeys(kinds)]
        full = config.size("max_window_layers", 0)
        return [None] if full >= config.size("num_hidden_layers") else [None, window] if full else [window]

    def _latent_attention(self) -> list[Linear]:
        """Return the projections of DeepSeek's multi-head latent attention."""
        config, hidden, heads = self._config, self._hidden, self._per_rank("num_attention_heads")
        plain, rotary, value = (config.size(f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
        q_rank, kv_rank = config.size("q_lora_rank", 0), config.size("kv_lora_rank")
        queries, keys_values = heads * (plain + rotary), heads * (plain + value)
        return [
            Linear("q_a_proj with kv_a_proj" if q_rank else "kv_a_proj", q_rank + kv_rank + rotary, hidden),
            Linear("q_b_proj" if q_rank else "q_proj", queries, q_rank or hidden, queries),
            Linear("kv_b_proj", keys_values, kv_rank, keys_values),
            Linear("o_proj", hidden, heads * value, heads * value),
        ]

    def _feed_forward(self, expert_parallel: bool) -> list[Linear]:
        """Return the linear layers of the dense MLPs, the shared experts, the router and the routed experts."""
        config = self._config
        count_key = "n_routed_experts" if self.has_latent_attention else _EXPERT_COUNTS.get(self.family)
        if count_key is None:
            if expert_parallel:
                raise InputError(f"--expert-parallel: a {self.family} model has no experts")
            return self._mlp("", self._per_rank("intermediate_size"))
        experts, top_k = config.size(count_key), config.size("num_experts_per_tok")
        if top_k > experts:
            raise config["num_experts_per_tok"].error(f"{top_k} is more than the {experts} experts")
        linears = []
        steps = max(config.size("decoder_sparse_step", 1), config.size("moe_layer_freq", 1))
        if config.size("first_k_dense_replace", 0) or config["mlp_only_layers"].elements() or steps > 1:
            linears += self._mlp("", self._per_rank("intermediate_size"))
        width_key = "intermediate_size" if self.family == "mixtral" else "moe_intermediate_size"
        if shared := config.size("n_shared_experts", 0) * config.size(width_key):
            linears += self._mlp("shared ", self._per_rank(width_key, shared))
        if shared := config.size("shared_expert_intermediate_size", 0):
            linears += self._mlp("shared ", self._per_rank("shared_expert_intermediate_size"))
        linears.append(Linear("router", experts, self._hidden, quantizable=False))
        if expert_parallel:
            return linears + self._mlp("expert ", config.size(width_key), self._per_rank(count_key), (top_k, experts))
        return linears + self._mlp("expert ", self._per_rank(width_key), experts, (top_k, experts))

    def _mlp(self, prefix: str, width: int, experts: int = 0, token_share: tuple[int, int] = (1, 1)) -> list[Linear]:
        shapes = {"gate_up_proj": (2 * width, self._hidden), "down_proj": (self._hidden, width)}
        return [
            Linear(prefix + name, n, k, width, experts=experts, token_share=token_share)
            for name, (n, k) in shapes.items()
        ]
