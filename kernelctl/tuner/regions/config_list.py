"""This module holds the configs that compete over a region, and computes their features together."""

from collections.abc import Mapping, Sequence

import numpy as np

from kernelctl.spec.fitted.features import VariantFeatures, contenders
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.tuner.regions.training import Rows


class ConfigList:
    """A `ConfigList` numbers some configs, variant by variant, and gives the features of those that suit a case."""

    def __init__(self, example: Case, occupancies: Mapping[Candidate, int]) -> None:
        by_variant = (
            [c for c in occupancies if c.variant is variant] for variant in example.manifest.variants.values()
        )
        self.by_variant = [own for own in by_variant if own]
        self.configs = [config for own in self.by_variant for config in own]
        self.occupancies = [occupancies[config] for config in self.configs]
        self.indices = {config: index for index, config in enumerate(self.configs)}
        self._features = [VariantFeatures(example, own, [occupancies[c] for c in own]) for own in self.by_variant]

    def suiting(self, case: Case) -> Rows:
        """Return the configs that are legal at a case, and worth measuring there."""
        standing, priors, logs = map(np.hstack, zip(*(each(case.scope) for each in self._features), strict=True))
        chosen = np.flatnonzero(contenders(standing, priors))
        return Rows(chosen, logs.T[chosen], np.empty(0))

    def timed(self, case: Case, times: Mapping[Candidate, float]) -> Rows:
        """Return those of the timed configs that are in the list, with their times."""
        known: Sequence[Candidate] = [config for config in times if config in self.indices]
        chosen = np.array([self.indices[config] for config in known], np.intp)
        logs = np.hstack([features(case.scope).logs for features in self._features]).T
        return Rows(chosen, logs[chosen], np.log2([times[config] for config in known]))
