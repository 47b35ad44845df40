"""This module selects configs from the tables: a problem's own entry, a fitted selector's choice, or a neighbour's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from kernelctl.runtime.select.entry_group import EntryGroup
from kernelctl.runtime.select.rejections import BuildKey, Rejections, build_key
from kernelctl.runtime.select.selector import Proposal, Query
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import GpuModel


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

    def rank(
        self, query: Query, before_neighbours: Callable[[GpuModel], Iterable[Proposal]] = lambda gpu: ()
    ) -> Iterator[Proposal]:
        """Yield each group's proposals in turn, with any others for its GPU model ahead of its neighbours."""
        gpu = query.gpu
        if self._targets and gpu.target not in self._targets:
            query.passed_over.append(f"the tables are for {', '.join(sorted(self._targets))}, not {gpu.target}")
        for group in self.groups_for(query.case.problem, gpu):
            entry = None
            for entry, model, us in group.tuned(query):
                yield _prediction(query, group, entry, model, us) if model else _proposal(query, group, entry)
            yield from before_neighbours(group.gpu)
            for entry, _, _ in group.neighbours(query):
                yield _proposal(query, group, entry)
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
        return bool(self.groups_of(problem, gpu.target))

    def tuned_choices(self, target: str) -> list[Problem]:
        """Return each set of compile-time choices that a table of the target has."""
        return [dict(zip(self.manifest.choices, key[1:], strict=True)) for key in self.groups if key[0] == target]

    def groups_of(self, problem: Problem, target: str) -> list[EntryGroup]:
        """Return all of a target's groups that have the problem's compile-time choices."""
        return list(self.groups.get(build_key(self.manifest, problem, target), {}).values())

    def groups_for(self, problem: Problem, gpu: GpuModel) -> list[EntryGroup]:
        """Return the groups that apply, in order.

        This model's measurements come first, then other models' by their likeness, then the estimates for this model
        and for its target.
        """
        groups = self.groups_of(problem, gpu.target)
        usable = [group for group in groups if not group.estimated or group.gpu.name in (gpu.name, gpu.target)]
        return sorted(usable, key=lambda group: (group.estimated, _unlikeness(group.gpu, gpu)))


def _unlikeness(other: GpuModel, gpu: GpuModel) -> tuple[bool, int, int, str]:
    """Return a key that puts a model itself first, and then others by SM count and by how their names begin."""
    shared_letters = sum(other.name.startswith(gpu.name[: end + 1]) for end in range(len(gpu.name)))
    return other.name != gpu.name, abs(other.sms - gpu.sms), -shared_letters, other.name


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
