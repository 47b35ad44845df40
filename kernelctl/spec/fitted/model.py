"""This module defines a fitted selector, which ranks a bounded set of configs for any problem in a region."""

import math
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kernelctl.spec.entry import Entry
from kernelctl.spec.expr.tree import Scope
from kernelctl.spec.fitted.features import Floats, VariantFeatures, contenders, features_hash
from kernelctl.spec.fitted.network import ONE, InputLayer, OutputLayers
from kernelctl.spec.manifest.model import Manifest, Problem, describe
from kernelctl.spec.size_range import SizeRegion, as_written
from kernelctl.spec.target import GpuModel
from kernelctl.wording import counted


class FittedConfig(NamedTuple):
    """A `FittedConfig` is one of the configs that a selector chooses from."""

    entry: Entry  # the config, with its time and its hashes at one problem where it won
    occupancy: int
    least: tuple[int, ...]  # for each size that lookup goes by, the limits outside which it is not worth scoring
    most: tuple[int, ...]


class HeldOutProblem(NamedTuple):
    """A `HeldOutProblem` has the times of the selector's config and of the best, where it was not fitted."""

    sizes: dict[str, int]
    us: float
    best_us: float
    tried: int


@dataclass(frozen=True, eq=False)
class FittedVariant:
    """A `FittedVariant` has one variant's configs, and its part of the network."""

    configs: tuple[FittedConfig, ...]
    layer: InputLayer


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A `FittedModel` is what `tune` writes for several ranges."""

    manifest: Manifest
    gpu: GpuModel
    problem: Problem  # with each range's last size
    region: SizeRegion
    sms: int | None
    variants: tuple[FittedVariant, ...]
    output: OutputLayers
    features: str  # the hash of the features that it was fitted on
    neighbour_distance: float = 0  # a neighbour that is at most this far was measured to be the better choice
    held_out: tuple[HeldOutProblem, ...] = ()
    problems: int = 0  # how many it was fitted on
    measurements: int = 0
    partial: bool = False  # fitted on only a part of the space
    outdated: str | None = None  # why the manifest no longer has its configs; it then has no `variants`
    row: Any = None  # of an outdated model, as it was read

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return describe({**as_written(self.problem, *self.region), **({"sms": self.sms} if self.sms else {})})

    def summary(self) -> list[str]:
        """Return sentences that say what the selector chooses from, what it was fitted on, and what it loses."""
        cubins = {cubin for entry in self.entries for cubin in entry.cubins}
        lines = [
            f"The selector chooses among {counted(len(self.entries), 'config')} in {counted(len(cubins), 'cubin')}"
        ]
        lines.append(f"It was fitted on {counted(self.measurements, 'time')} at {counted(self.problems, 'problem')}")
        if not self.held_out:
            return [*lines, "No other problem was left to score it on"]
        mean, worst = (each - 1 for each in mean_and_worst_loss(self.held_out))
        others = counted(len(self.held_out), "other problem")
        return [*lines, f"At {others} it loses {mean:.1%} on average and {worst:.1%} at worst"]

    @property
    def entries(self) -> list[Entry]:
        return [config.entry for variant in self.variants for config in variant.configs]

    @cached_property
    def unusable(self) -> str | None:
        """Return why the model no longer describes the manifest, if it does not."""
        variants = [variant.configs[0].entry.candidate.variant for variant in self.variants]
        if not self.outdated and features_hash(self.manifest, variants) != self.features:
            return "the manifest's work, grids or cost have changed since it was fitted"
        return self.outdated

    def bounds(self, name: str) -> tuple[int, int]:
        """Return the least and the greatest value of a size that the model was fitted for."""
        ranges = ((each.first, each.last) for each in self.region if each.axis == name)
        return next(ranges, (int(self.problem[name]), int(self.problem[name])))

    def is_for(self, problem: Problem, region: SizeRegion, sms: int | None) -> bool:
        """Return whether this model was fitted for exactly that region."""
        return (self.problem, self.region, self.sms) == (problem, region, sms)

    def covers(self, problem: Problem, region: SizeRegion, sms: int | None) -> bool:
        """Return whether all of another region, with that problem's other values, lies within this model's."""
        ends = {name: (int(problem[name]),) * 2 for name in self.manifest.lookup_sizes}
        ends |= {each.axis: (each.first, each.last) for each in region}
        is_alike = (self.manifest.choices_of(problem), sms) == (self.manifest.choices_of(self.problem), self.sms)
        return is_alike and all(self.bounds(n)[0] <= a and b <= self.bounds(n)[1] for n, (a, b) in ends.items())

    @cached_property
    def variant_features(self) -> list[VariantFeatures]:
        """Return each variant's features, which are derived from the manifest when they are first needed."""
        example = self.entries[0].case(self.manifest)
        configs = (variant.configs for variant in self.variants)
        return [
            VariantFeatures(example, [c.entry.candidate for c in own], [c.occupancy for c in own]) for own in configs
        ]

    def rank(self, scope: Scope, sizes: Collection[str]) -> Iterator[tuple[Entry, float]]:
        """Yield the configs that suit a problem, the fastest first, each with its predicted microseconds.

        Only the configs that are worth scoring at these of its `sizes` take part, unless none of them suits it.
        """
        values = np.array([[scope[name] if name in sizes else np.nan] for name in self.manifest.lookup_sizes], float)
        near = ~((values < self._limits[0]) | (values > self._limits[1])).any(axis=0)
        scores = self._scores(scope, near)
        if scores.min() == math.inf:
            scores = self._scores(scope, np.ones_like(near))
        for index in np.argsort(scores, kind="stable").tolist():
            if scores[index] < math.inf:
                yield self._entries[index], 2 ** (float(scores[index]) / ONE**2)

    def _scores(self, scope: Scope, wanted: Any) -> Floats:
        """Return the score of each wanted config that suits the problem, and infinity for the others."""
        (scores, standing, priors), start = np.zeros((3, len(wanted))), 0
        for variant, features in zip(self.variants, self.variant_features, strict=True):
            own, start = slice(start, start + features.count), start + features.count
            if wanted[own].any():
                standing[own], priors[own], logs = features(scope)
                scores[own] = self.output.scores(variant.layer(logs), logs[0])
        return np.where(contenders(standing * wanted, priors), scores, math.inf)

    @cached_property
    def _entries(self) -> list[Entry]:
        return self.entries

    @cached_property
    def _limits(self) -> Floats:
        """Return the least and the most of each size for each config."""
        limits = [(config.least, config.most) for variant in self.variants for config in variant.configs]
        return np.array(limits, float).transpose(1, 2, 0)


def mean_and_worst_loss(held_out: Collection[HeldOutProblem]) -> tuple[float, float]:
    """Return the geometric mean and the greatest of the selector's time over the best config's."""
    ratios = [each.us / each.best_us for each in held_out]
    return statistics.geometric_mean(ratios), max(ratios)
