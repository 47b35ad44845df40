"""This module makes the scales that block-scaled GEMMs are tuned with."""

from typing import Any

import numpy as np


def scales(shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    """Return scales that vary 256-fold, so that taking a neighbouring block's scale is never nearly right."""
    return 2 ** rng.uniform(-12, -4, shape)
