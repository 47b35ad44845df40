"""This module selects configs from the tables: a problem's own entry, a fitted selector's choice, or a neighbour's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelctl.runtime.select.rejections import BuildKey, Rejections, build_key
from kernelctl.runtime.select.selector import Proposal, Query
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import GpuModel

RANGE_SLACK = 1.5  # a group's entries serve this far past its smallest and its largest size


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

    def rank(self, query: Query) -> Iterator[tuple[Entry, FittedModel | None, float | None]]:
        """Yield the entries for the very problem, then a fitted selector's configs, and then the nearest entries.

        A selector's config comes with the selector and its predicted time. Neighbours come before those only within
        the distance where they were measured to do better.
        """
        fitted = (model for model in self.models if reaches(query, model.bounds) and not model.unusable)
        model = min(fitted, key=lambda model: model.sms != query.cap, default=None)
        if model is None:
            yield from ((entry, None, None) for entry, _ in self._nearest(query))
            return
        if model.neighbour_distance or self._has_exact(query):
            for entry, far in self._nearest(query):
                if far > model.neighbour_distance and (far > 1 or entry.sms != query.cap):
                    break
                yield entry, None, None
        yield from ((entry, model, us) for entry, us in model.rank(query.case.scope, query.sizes))
        yield from ((entry, None, None) for entry, _ in self._nearest(query))

    def _has_exact(self, query: Query) -> bool:
        inside = np.ones(len(self.entries), bool)
        for name in query.sizes if self.entries else ():
            size = max(int(query.case.problem[name]), 1)
            inside &= (self.bounds[name][0] <= size) & (size <= np.maximum(self.bounds[name][1], 1))
        return bool(inside.any())

    def _nearest(self, query: Query) -> Iterator[tuple[Entry, float]]:
        """Yield the entries and their distances, the nearest first, unless the problem is outside what they serve."""
        problem = query.case.problem
        if self.entries and reaches(query, lambda name: (self.bounds[name].min(), self.bounds[name].max())):
            closest = {name: np.clip(problem[name], *self.bounds[name]) for name in self.sizes}
            zeros = np.zeros(len(self.entries))
            far = zeros + distance([problem[name] for name in query.sizes], [closest[name] for name in query.sizes])
            differs = np.any([zeros, *(own != problem[name] for name, own in closest.items())], axis=0)
            for index in np.lexsort((differs, self.caps != (query.cap or 0), far)).tolist():
                yield self.entries[index], far[index]


class TableSelector:
    """A `TableSelector` proposes the entries that have the problem's compile-time choices."""

    def __init__(self, manifest: Manifest, tables: Sequence[Table], rejections: Rejections) -> None:
        """Group the entries. Of two for one problem, the earlier table's comes first, and a range's comes last."""
        self.manifest = manifest
        self.groups: dict[BuildKey, dict[tuple[str, bool], EntryGroup]] = defaultdict(dict)
        self._targets = {table.gpu.target for table in tables if table.entries or table.models}
        for table in tables:
            for entry in sorted(table.entries, key=lambda entry: entry.size_range is not None):
                if not (rejections and rejections.withholds(entry)):
                    self._group(table, entry.problem, entry.estimated).entries.append(entry)
            for model in table.models:
                self._group(table, model.problem, estimated=False).models.append(model)

    def _group(self, table: Table, problem: Problem, estimated: bool) -> EntryGroup:
        groups = self.groups[build_key(self.manifest, problem, table.gpu.target)]
        return groups.setdefault((table.gpu.name, estimated), EntryGroup(table.gpu, estimated, [], self.manifest.sizes))

    def rank(self, query: Query) -> Iterator[Proposal]:
        gpu = query.gpu
        if self._targets and gpu.target not in self._targets:
            query.passed_over.append(f"the tables are for {', '.join(sorted(self._targets))}, not {gpu.target}")
        for group in self.groups_for(query.case.problem, gpu):
            entry = None
            for entry, model, us in group.rank(query):
                yield _prediction(query, group, entry, model, us) if model else _proposal(query, group, entry)
            if not entry:
                stale = (f"the fitted selector is stale: {model.unusable}" for model in group.models if model.unusable)
                outside = f"the problem is outside the range that is tuned for {group.gpu.name}"
                query.passed_over.append(next(stale, outside))

    def configs(self, problem: Problem, gpu: GpuModel) -> list[Candidate]:
        return [entry.candidate for group in self.groups_for(problem, gpu) for entry in group.all_entries]

    def gpus(self) -> set[GpuModel]:
        """Return the GPU models that have an entry or a selector to serve."""
        return {group.gpu for groups in self.groups.values() for group in groups.values()}

    def has_any(self, problem: Problem, gpu: GpuModel) -> bool:
        """Return whether any table of the GPU's target has the problem's compile-time choices."""
        return bool(self.groups.get(build_key(self.manifest, problem, gpu.target)))

    def groups_for(self, problem: Problem, gpu: GpuModel) -> list[EntryGroup]:
        """Return the groups that apply, in order.

        This model's measurements come first, then other models' by their likeness, then the estimates for this model
        and for its target.
        """
        groups = self.groups.get(build_key(self.manifest, problem, gpu.target), {}).values()
        usable = [group for group in groups if not group.estimated or group.gpu.name in (gpu.name, gpu.target)]
        return sorted(usable, key=lambda group: (group.estimated, _unlikeness(group.gpu, gpu)))


def _unlikeness(other: GpuModel, gpu: GpuModel) -> tuple[bool, int, int, str]:
    """Return a key that puts a model itself first, and then others by SM count and by how their names begin."""
    shared_letters = sum(other.name.startswith(gpu.name[: end + 1]) for end in range(len(gpu.name)))
    return other.name != gpu.name, abs(other.sms - gpu.sms), -shared_letters, other.name


def distance(wanted: Iterable[Any], tuned: Iterable[Any]) -> Any:
    """Return the product of the sizes' ratios, squared where the tuned size is the smaller. Those may be arrays.

    A config for a larger problem wastes part of a tile at worst. One for a smaller problem repeats its loads.
    """
    product: Any = 1.0
    for pair in zip(wanted, tuned, strict=True):
        size, own = (np.maximum(each, 1.0) for each in pair)
        product = product * np.where(own >= size, own / size, (size / own) * (size / own))
    return product


def is_near(query: Query, entry: Entry) -> bool:
    """Return whether the entry's distance from the problem is at most RANGE_SLACK."""
    wanted = {name: int(query.case.problem[name]) for name in query.sizes}
    closest = (np.clip(size, *entry.bounds(name)) for name, size in wanted.items())
    return bool(distance(wanted.values(), closest) <= RANGE_SLACK)


def reaches(query: Query, bounds: Callable[[str], tuple[int, int]]) -> bool:
    """Return whether each of the problem's sizes is within RANGE_SLACK of the least and the most that were tuned."""
    for name in query.sizes:
        size, (least, most) = float(max(int(query.case.problem[name]), 1)), bounds(name)
        if size * RANGE_SLACK < max(least, 1) or size > max(most, 1) * RANGE_SLACK:
            return False
    return True


def _prediction(query: Query, group: EntryGroup, entry: Entry, model: FittedModel, us: float | None) -> Proposal:
    reason = f"predicted by the selector that was fitted for {model} on {group.gpu.name}"
    if group.gpu.name != query.gpu.name:
        return Proposal(entry.candidate, "borrowed", f"{reason}, not on {query.gpu.name}", entry, predicted_us=us)
    return Proposal(entry.candidate, "predicted", reason, entry, predicted_us=us)


def _proposal(query: Query, group: EntryGroup, entry: Entry) -> Proposal:
    gpu, sizes = query.gpu, entry.size_range
    is_exact = entry.sms == query.cap and all(entry.serves(name, query.case.problem[name]) for name in query.sizes)
    which = f"the neighbour {entry}" if not is_exact else f"the range {sizes.axis}={sizes}" if sizes else "this problem"
    if group.estimated:
        return Proposal(entry.candidate, "estimate", f"estimated, not measured, for {which} on {group.gpu.name}", entry)
    reason = f"tuned for {which} on {group.gpu.name}"
    is_verified = is_exact and _has_other_sizes(query, entry)
    if group.gpu.name != gpu.name:
        return Proposal(entry.candidate, "borrowed", f"{reason}, not on {gpu.name}", entry, is_verified)
    return Proposal(entry.candidate, "exact" if is_exact else "neighbour", reason, entry, is_verified)


def _has_other_sizes(query: Query, entry: Entry) -> bool:
    """Return whether the sizes that lookup does not go by are the entry's too."""
    manifest, problem = query.case.manifest, query.case.problem
    return all(entry.serves(name, problem[name]) for name in manifest.sizes if name not in manifest.lookup_sizes)
