"""This module describes the layers that one rank of tensor parallelism holds."""

from dataclasses import dataclass

from kernelctl.adopt.models.config import HuggingFaceConfig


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
class Routing:
    """This is the choice of each token's experts from the router's logits."""

    experts: int
    top_k: int
    scoring: str
    biased: bool
    groups: int
    top_groups: int
    in_float32: bool


@dataclass(frozen=True)
class ExpertLayer:
    """This is a rank's routed experts as one call. Its two GEMMs are also listed, each as a `Linear`."""

    experts: int
    global_experts: int
    top_k: int
    hidden: int
    width: int
    activation: str
    gate_order: str
    biased: bool
    weight_on_input: bool


@dataclass(frozen=True)
class Attention:
    """This is one kind of attention layer on one rank."""

    heads: int
    kv_heads: int
    head_size: int
    window: int = 0
    chunk: int = 0  # a token sees only its own chunk of this many
    sinks: bool = False
    capped: bool = False


@dataclass(frozen=True)
class Uncovered:
    """This is a part of a model that gives no problem, with the reason."""

    name: str
    reason: str


UNREAD = "the shapes are not worked out"
Layer = Linear | Routing | ExpertLayer | Attention | Uncovered


def per_rank(config: HuggingFaceConfig, key: str, tp: int, size: int | None = None) -> int:
    """Return one rank's part of `size`, or of the key's value. An uneven split is an error that names the key."""
    size = size or config.size(key)
    if size % tp:
        raise config[key].error(f"{size} cannot be split among {tp} ranks")
    return size // tp


def per_rank_or_copied(config: HuggingFaceConfig, key: str, tp: int, count: int) -> int:
    """Return one rank's number of KV heads or groups, which are replicated where there are fewer than ranks."""
    return 1 if tp % count == 0 else per_rank(config, key, tp, count)
