"""This module ranks one GPU model's entries and fitted selectors for a problem."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelctl.runtime.select.selector import Query
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.target import GpuModel

RANGE_SLACK = 1.5  # a group's entries serve this far past its smallest and its largest size


class Ranked(NamedTuple):
    """A `Ranked` is an entry or, with a fitted selector and its predicted time, one of that selector's configs."""

    entry: Entry
    model: FittedModel | None = None
    us: float | None = None


@dataclass(frozen=True)
class EntryGroup:
    """An `EntryGroup` holds the entries that are searched together: one GPU model's, for one set of choices."""

    gpu: GpuModel
    estimated: bool
    entries: list[Entry]
    sizes: Sequence[str]
    models: list[FittedModel] = field(default_factory=list)

    @property
    def all_entries(self) -> list[Entry]:
        return [*self.entries, *(entry for model in self.models if not model.unusable for entry in model.entries)]

    @cached_property
    def bounds(self) -> dict[str, NDArray[np.int64]]:
        """Return two rows for each size: the least that each entry was tuned for, and the greatest."""
        return {name: np.array([entry.bounds(name) for entry in self.entries], np.int64).T for name in self.sizes}

    @cached_property
    def caps(self) -> NDArray[np.int64]:
        return np.array([entry.sms or 0 for entry in self.entries])

    def tuned(self, query: Query) -> Iterator[Ranked]:
        """Yield the entries for the very problem, and then a fitted selector's configs.

        Neighbours come between those only within the distance where they were measured to do better.
        """
        fitted = (model for model in self.models if reaches(query, model.bounds) and not model.unusable)
        model = min(fitted, key=lambda model: model.sms != query.cap, default=None)
        limit = model.neighbour_distance if model else 0
        if limit or self._has_exact(query):
            for entry, far in self._nearest(query):
                if far > limit and (far > 1 or entry.sms != query.cap):
                    break
                yield Ranked(entry)
        if model:
            yield from (Ranked(entry, model, us) for entry, us in model.rank(query.case.scope, query.sizes))

    def neighbours(self, query: Query) -> Iterator[Ranked]:
        """Yield the entries, the nearest first, unless the problem is outside the sizes that they serve."""
        return (Ranked(entry) for entry, _ in self._nearest(query))

    def _has_exact(self, query: Query) -> bool:
        if not self.entries:
            return False
        inside = np.ones(len(self.entries), bool)
        for name in reversed(query.sizes):  # the last are a layer's, which few entries share
            size, (least, most) = max(int(query.case.problem[name]), 1), self.bounds[name]
            inside &= (least <= size) & (size <= np.maximum(most, 1))
            if not np.count_nonzero(inside):
                return False
        return True

    def _nearest(self, query: Query) -> Iterator[tuple[Entry, float]]:
        """Yield the neighbours with their distances."""
        problem = query.case.problem
        if self.entries and reaches(query, lambda name: (self.bounds[name].min(), self.bounds[name].max())):
            closest = {name: np.clip(problem[name], *self.bounds[name]) for name in self.sizes}
            zeros = np.zeros(len(self.entries))
            far = zeros + distance([problem[name] for name in query.sizes], [closest[name] for name in query.sizes])
            differs = np.any([zeros, *(own != problem[name] for name, own in closest.items())], axis=0)
            for index in np.lexsort((differs, self.caps != (query.cap or 0), far)).tolist():
                yield self.entries[index], far[index]


def distance(wanted: Iterable[Any], tuned: Iterable[Any]) -> Any:
    """Return the product of the sizes' ratios, squared where the tuned size is the smaller. Those may be arrays.

    A config for a larger problem wastes part of a tile at worst. One for a smaller problem repeats its loads.
    """
    product: Any = 1.0
    for pair in zip(wanted, tuned, strict=True):
        size, own = (np.maximum(each, 1.0) for each in pair)
        product = product * np.where(own >= size, own / size, (size / own) * (size / own))
    return product


def reaches(query: Query, bounds: Callable[[str], tuple[int, int]]) -> bool:
    """Return whether each of the problem's sizes is within RANGE_SLACK of the least and the most that were tuned."""
    for name in query.sizes:
        size, (least, most) = float(max(int(query.case.problem[name]), 1)), bounds(name)
        if size * RANGE_SLACK < max(least, 1) or size > max(most, 1) * RANGE_SLACK:
            return False
    return True
