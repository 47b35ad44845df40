"""This reference routes in float64, by sorting."""

from typing import Any

import numpy as np

# A biased score is rounded to float32, so two that are closer than this share of their size may come in either order.
TOO_CLOSE = 2e-6


def route(
    logits: Any,
    scoring: str,
    top_k: int,
    groups: int,
    top_groups: int,
    renormalize: bool,
    scale: float,
    bias: Any = None,
) -> dict[str, Any]:
    """Return each token's experts, the best first, and their weights. Tokens that rounding decides are marked."""
    logits = _comparable(logits)
    scores = _scores(logits, scoring)
    merits = logits if bias is None else _comparable(scores + bias)
    tokens, experts = logits.shape
    is_undecided = np.zeros(tokens, bool)
    is_excluded = np.zeros(logits.shape, bool)
    if top_groups < groups:
        by_group = np.sort(merits.reshape(tokens, groups, experts // groups))
        group_merits = by_group[..., -1 if bias is None else -2 :].sum(-1)
        order = np.argsort(-group_merits, kind="stable")
        is_excluded = np.repeat(np.argsort(order) >= top_groups, experts // groups, axis=1)
        is_undecided |= _has_close_pair(np.take_along_axis(group_merits, order[:, top_groups - 1 : top_groups + 1], 1))
    order = np.lexsort([-merits, is_excluded])
    is_undecided |= _has_close_pair(np.take_along_axis(merits, order[:, : top_k + 1], 1))

    ids = order[:, :top_k]
    weights = np.take_along_axis(scores, ids, 1)
    if renormalize:
        weights = _scores(np.take_along_axis(logits, ids, 1), scoring)
        weights /= weights.sum(1, keepdims=True) + 1e-20
    marks = np.repeat(is_undecided[:, None] & (bias is not None), top_k, axis=1).astype(np.uint8)
    return {"ids": ids, "weights": weights * scale, "marks(ids)": marks, "marks(weights)": marks}


def _comparable(values: Any) -> Any:
    return np.nan_to_num(np.asarray(values, "f8"), nan=-np.inf, neginf=-np.inf, posinf=float(np.finfo("f4").max))


def _scores(logits: Any, scoring: str) -> Any:
    if scoring == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    if scoring == "sqrtsoftplus":
        return np.sqrt(np.logaddexp(0, logits))
    powers = np.exp(logits - logits.max(1, keepdims=True, initial=np.finfo("f4").min))
    return powers / np.maximum(powers.sum(1, keepdims=True), 1)


def _has_close_pair(descending: Any) -> Any:
    """Return which rows have neighbours that differ by next to nothing. Equal ones go by their index."""
    finite = np.maximum(descending, np.finfo("f4").min)
    gaps, sizes = np.abs(np.diff(finite)), np.maximum(np.abs(finite[:, :-1]), 0.1)
    return ((gaps > 0) & (gaps < TOO_CLOSE * sizes)).any(1)
