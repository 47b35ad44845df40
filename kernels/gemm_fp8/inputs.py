"""Test data for block-scaled GEMMs."""

from typing import Any

import numpy as np


def scales(shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    """Over a range of 256 to 1, so that taking a neighbouring block's scale is never nearly right."""
    return 2 ** rng.uniform(-12, -4, shape)
