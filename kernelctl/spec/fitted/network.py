"""This module evaluates the small neural network that corrects each config's prior time.

It works in fixed point, so that Python and C++ get the same scores, and so choose the same config.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelctl.spec.fitted.features import Floats

FIRST_WIDTH, SECOND_WIDTH = 32, 16
ONE = 1024  # the fixed-point value of 1
# With these limits, no sum overflows 32 bits.
MAX_WEIGHT, MAX_VALUE, MAX_BIAS = 4095, 8191, 32767


@dataclass(frozen=True, eq=False)
class InputLayer:
    """An `InputLayer` is the part of the network that belongs to one variant. Its arrays hold whole numbers."""

    scaling: Floats  # for each feature: its centre, its scale, and the least and the most that it was fitted at
    weights: Floats  # FIRST_WIDTH rows of one weight for each feature
    biases: Floats  # FIRST_WIDTH rows of one bias for each config, which is all that the network knows of its params

    def __call__(self, features: Floats) -> Floats:
        """Return the first layer's values for each config. A feature is clamped to the values that were seen."""
        centre, scale, least, most = self._scaling_by_config
        inputs = np.minimum(np.maximum(np.rint((features - centre) * scale), least), most)
        return _activated(self.weights @ inputs, self.biases)

    @cached_property
    def _scaling_by_config(self) -> list[Floats]:
        """Return each row of the scaling in the features' own shape, since NumPy is slow to broadcast short rows."""
        centre, *others = np.repeat(self.scaling[:, :, None], self.biases.shape[1], axis=2)
        return [centre / ONE, *others]


@dataclass(frozen=True, eq=False)
class OutputLayers:
    """`OutputLayers` is the part of the network that all the variants share. Its arrays hold whole numbers."""

    weights: Floats  # SECOND_WIDTH rows of FIRST_WIDTH weights
    biases: Floats
    output: Floats  # SECOND_WIDTH weights, and then a bias

    def scores(self, first: Floats, log_priors: Floats) -> Floats:
        """Return each config's predicted log2 of its microseconds, in units of 1 / ONE**2."""
        second = _activated(self.weights @ first, self.biases[:, None])
        return np.asarray(self.output[:-1] @ second + self.output[-1] * ONE + np.rint(log_priors * ONE) * ONE)


def _activated(sums: Floats, biases: Floats) -> Floats:
    return np.asarray(np.minimum(np.maximum(np.floor(sums / ONE) + biases, 0), MAX_VALUE))
