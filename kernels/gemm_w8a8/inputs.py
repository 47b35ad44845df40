"""This module makes the weights of a W8A8 GEMM with zero points, whose sums must belong to them."""

from typing import Any

import numpy as np


def weights_and_sums(n: int, k: int, zero_points: int, rng: np.random.Generator) -> dict[str, Any]:
    """Return random weights with the sum of each row, or nothing if the GEMM reads no sums."""
    if not zero_points:
        return {}
    b = rng.integers(-128, 128, (n, k), np.int8)
    return {"b": b, "b_sums": b.sum(1, dtype=np.int32)}
