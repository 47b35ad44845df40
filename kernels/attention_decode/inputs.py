"""Inputs that depend on each other, for `tune` and `bench`: every request has `length` tokens, in shuffled pages."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def make_inputs(
    rng: np.random.Generator,
    batch: int,
    length: int,
    page_size: int,
    max_pages: int,
    pages: int,
    q_tokens: int,
    beams: int,
    draft: str,
) -> dict[str, NDArray[Any]]:
    """Those that the problem does not have are ignored."""
    capacity = max_pages * page_size
    inputs: dict[str, NDArray[Any]] = {
        "lengths": np.full(batch, min(length, capacity)),
        "page_table": np.resize(rng.permutation(pages), (batch, max_pages)),
    }
    if draft == "tree":
        inputs["tree_mask"] = np.array([random_tree(rng, q_tokens) for _ in range(batch)]).reshape(batch * q_tokens, -1)
    if beams > 1:
        sources = inputs["beam_sources"] = rng.integers(beams, size=(batch, capacity))
        sources[:, max(min(length, capacity) - 1, 0)] = np.arange(batch) % beams  # the newest token is a beam's own
    return inputs


def random_tree(rng: np.random.Generator, tokens: int) -> NDArray[np.uint32]:
    """Each token sees itself and its ancestors."""
    sees = np.eye(tokens, -(-tokens // 32) * 32, dtype=bool)
    for token in range(1, tokens):
        sees[token] |= sees[rng.integers(token)]
    return np.packbits(sees, axis=1, bitorder="little").view("<u4")
