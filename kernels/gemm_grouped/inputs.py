"""This module spreads rows over the groups when a grouped GEMM is tuned or benchmarked."""

from typing import Any

import numpy as np

ALIGNMENT = 128  # rows; where groups start in the contiguous layout
SPREAD = 0.3  # the deviation of the logarithm of an expert's popularity
SWINGS = (0, 0, 1, -1, 0.5, -0.5, 1.5, -1.5)  # of the total from draw to draw, in deviations


def spread(total: int, groups: int, most: int, rng: np.random.Generator, even: bool) -> Any:
    """Return `total` split over the groups, as by a router with log-normal preferences. Each gets one if it can."""
    if even or total <= groups:
        return total // groups + (np.arange(groups) < total % groups)
    counts = np.ones(groups, np.int64)
    popularity = rng.lognormal(0, SPREAD, groups)
    while left := total - int(counts.sum()):
        weights = popularity * (counts < most)
        counts = np.minimum(counts + rng.multinomial(left, weights / weights.sum()), most)
    return counts


def grouping(
    layout: str, groups: int, m: int, rows: int, rng: np.random.Generator, benchmark: bool, draw: int
) -> dict[str, Any]:
    """Return the layout's grouping tensor, with `m` rows for each group on average, as far as they fit.

    Under `bench` every group gets the same number, which is what the peers are timed with.
    """
    room = groups * rows if layout == "masked" else rows
    total = min(groups * m, room)
    # These experts' share of all tokens varies too, as far as the buffers have room and each can keep a row.
    deviation = min(SPREAD * m * groups**0.5, (room - total) / max(SWINGS), max(total - groups, 0) / max(SWINGS))
    total += 0 if benchmark else int(SWINGS[draw % len(SWINGS)] * deviation)
    if layout == "masked":
        return {"counts": spread(total, groups, rows, rng, benchmark)}
    if layout == "offsets":
        return {"offsets": np.concatenate([[0], np.cumsum(spread(total, groups, rows, rng, benchmark))])}
    row_groups = np.full(rows, -1)
    start = 0
    for group, count in enumerate(spread(total, groups, rows, rng, benchmark)):
        # Padding takes room, so a group is cut short where it would leave none for those after it.
        end = max(start, min(start + count, (rows // ALIGNMENT - (groups - 1 - group)) * ALIGNMENT + rows % ALIGNMENT))
        row_groups[start:end] = group
        start = -(-end // ALIGNMENT) * ALIGNMENT
    return {"row_groups": row_groups}
