"""This module maps the arguments of `ops.moe_route` to its kernel's."""

from typing import Any

from kernelctl.errors import InputError
from kernelctl.runtime.built_in_call import call_built_in


def moe_route(
    logits: Any,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    bias: Any = None,
    groups: int | None = None,
    top_groups: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the pair of (int32 ids, float32 weights) of each token's `top_k` experts, the best first.

    `logits` is [tokens, experts]. `scoring` turns them into scores: softmax, sigmoid or sqrtsoftplus. The experts with
    the highest `scores + bias` are chosen, from the best `top_groups` of `groups`. Their weights are their scores,
    made to sum to 1 if `renormalize` is set, times `scale`. `out` is a pair to write into.
    """
    if out is not None and not (isinstance(out, (tuple, list)) and len(out) == 2):
        raise InputError("moe_route: out must be a pair of (ids, weights)")
    if top_groups is None and groups not in (None, 1):
        raise InputError("moe_route: with groups, give top_groups too")
    ids, weights = (None, None) if out is None else out
    arguments = {
        "logits": logits,
        "bias": bias,
        "ids": ids,
        "weights": weights,
        "scoring": scoring,
        "biased": int(bias is not None),
        "top_k": top_k,
        "groups": groups,
        "top_groups": top_groups,
        "renormalize": renormalize,
        "scale": scale,
    }
    return call_built_in("moe_route", None, arguments, stream, None, None)
