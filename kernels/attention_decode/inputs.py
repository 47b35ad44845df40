"""This module makes attention's lengths, page tables and masks for `tune` and `bench`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelctl.spec.expr.tree import cdiv

SIGMA = 0.7  # of the logarithm of uneven lengths


def make_inputs(
    rng: np.random.Generator,
    batch: int,
    length: int,
    paged: int,
    page_size: int,
    max_pages: int,
    pages: int,
    q_tokens: int,
    window: int,
    beams: int,
    draft: str,
    rope: str,
    csr: int,
    table_entries: int,
    ragged_q: int,
    queries: int,
) -> dict[str, NDArray[Any]]:
    """Return lengths that average `length`, shuffled pages, and what else depends on them or on each other.

    The lengths are uneven where the page table has spare room, and the numbers of query tokens where `q` has too few
    for every request to have `q_tokens`.
    """
    if batch == 0:
        return {}
    capacity = max_pages * page_size
    has_room = paged and max_pages > cdiv(length, page_size)
    if has_room and batch > 1 and length >= q_tokens and not window and beams == 1:
        lengths = uneven_lengths(rng, batch, length, q_tokens, capacity)
        used = np.arange(max_pages) * page_size < lengths[:, None]
        page_table = np.zeros((batch, max_pages), int)
        page_table[used] = np.resize(rng.permutation(pages), used.sum())
    else:
        lengths = np.full(batch, min(length, capacity))
        page_table = np.resize(rng.permutation(pages), (batch, max_pages))
    if csr and (-(-lengths // page_size)).sum() > table_entries:
        lengths = np.minimum(lengths, table_entries // batch * page_size)
    if rope != "none" and paged and pages < batch * max_pages:
        give_newest_tokens_own_pages(page_table, np.maximum(lengths - 1, 0) // page_size, rng.permutation(pages))
    inputs: dict[str, NDArray[Any]] = {"lengths": lengths, "page_table": page_table}
    if csr:
        inputs |= as_csr(page_table, lengths, page_size, table_entries)
    counts = np.full(batch, q_tokens)
    if ragged_q:
        counts = rng.multivariate_hypergeometric(counts, min(queries, batch * q_tokens))
        inputs["query_starts"] = np.r_[0, counts.cumsum()]
    if draft == "tree":
        masks = np.concatenate([random_tree(rng, q_tokens)[:count] for count in counts])
        inputs["tree_mask"] = np.pad(masks, [(0, queries - len(masks) if ragged_q else 0), (0, 0)])
    if beams > 1:
        sources = inputs["beam_sources"] = rng.integers(beams, size=(batch, capacity))
        sources[:, max(min(length, capacity) - 1, 0)] = np.arange(batch) % beams  # the newest token is a beam's own
    return inputs


def as_csr(page_table: NDArray[Any], lengths: NDArray[Any], page_size: int, entries: int) -> dict[str, NDArray[Any]]:
    """Return a page table and its lengths as a CSR table, with -1 in the entries that it does not use."""
    counts = -(-lengths // page_size)
    used = page_table[np.arange(page_table.shape[1]) < counts[:, None]]
    return {
        "page_indptr": np.r_[0, counts.cumsum()],
        "page_indices": np.pad(used, (0, entries - len(used)), constant_values=-1),
        "last_page_lengths": (lengths - 1) % page_size + 1,
    }


def give_newest_tokens_own_pages(page_table: NDArray[Any], newest: NDArray[Any], pool: NDArray[Any]) -> None:
    """Refill the page table so that no request reads a page that another appends to, with -1 where none is left."""
    batch = len(page_table)
    own, shared = pool[:batch], pool[batch:]
    earlier = np.arange(page_table.shape[1]) < newest[:, None]
    page_table[...] = -1
    if len(shared):
        page_table[earlier] = np.resize(shared, earlier.sum())
    page_table[np.arange(len(own)), newest[: len(own)]] = own


def uneven_lengths(rng: np.random.Generator, batch: int, mean: int, least: int, most: int) -> NDArray[np.int64]:
    """Return a log-normal draw, scaled so that it has exactly that mean once it is clipped and rounded."""
    weights, total = rng.lognormal(sigma=SIGMA, size=batch), batch * mean
    low, high = 0.0, most / weights.min()
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (middle, high) if np.clip(middle * weights, least, most).sum() <= total else (low, middle)
    exact = np.clip(low * weights, least, most)
    lengths: NDArray[np.int64] = exact.astype(np.int64)
    lengths[np.argsort(lengths - exact, kind="stable")[: total - lengths.sum()]] += 1  # those that lost the most
    return lengths


def random_tree(rng: np.random.Generator, tokens: int) -> NDArray[np.uint32]:
    """Return the mask of a random tree of draft tokens, in which each token sees itself and its ancestors."""
    sees = np.eye(tokens, -(-tokens // 32) * 32, dtype=bool)
    for token in range(1, tokens):
        sees[token] |= sees[rng.integers(token)]
    return np.packbits(sees, axis=1, bitorder="little").view("<u4")
