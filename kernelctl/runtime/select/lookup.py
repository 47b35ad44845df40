"""Which config runs a case, and why. The C++ header follows the same order: build/lookup.h."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kernelctl.errors import InputError
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.table import Entry, Table
from kernelctl.spec.target import GpuModel

Source = Literal["exact", "neighbour", "borrowed", "estimate", "default"]
Configs = Callable[[Case], Iterable[Candidate]]

# A tuned range reaches this far past its smallest and largest size.
RANGE_SLACK = 1.5
# Under batch invariance, a call adds in the order that it would with this batch. It is large and odd, so that a config
# which can run it can seldom fail to run another, and it fits any dimension of a grid.
PROBE_BATCH = 65535


@dataclass(frozen=True)
class Selection:
    candidate: Candidate
    plan: Plan
    source: Source
    reason: str
    entry: Entry | None = None

    def to_json(self) -> dict[str, Any]:
        return {**self.candidate.to_json(), "source": self.source, "reason": self.reason}


@dataclass(frozen=True)
class EntryGroup:
    """Entries that are searched together: those of one GPU model and one set of compile-time choices."""

    gpu: GpuModel
    estimated: bool
    entries: list[Entry]
    sizes: Sequence[str]

    @cached_property
    def bounds(self) -> dict[str, NDArray[np.int64]]:
        """For each size, two rows: the least that each entry serves, and the most."""
        return {name: np.array([entry.bounds(name) for entry in self.entries], np.int64).T for name in self.sizes}

    @cached_property
    def caps(self) -> NDArray[np.int64]:
        return np.array([entry.sms or 0 for entry in self.entries])


def _none(case: Case) -> Iterable[Candidate]:
    return ()


class Lookup:
    def __init__(
        self, manifest: Manifest, tables: Sequence[Table], fallbacks: Configs = _none, spares: Configs = _none
    ) -> None:
        """Where two entries have one problem, the earlier table's comes first, and a single problem's before a range's.

        The `spares` are tried after all else.
        """
        self._manifest, self._fallbacks, self._spares = manifest, fallbacks, spares
        self.batch_invariant = any(table.batch_invariant for table in tables)
        self.groups: dict[tuple[Any, ...], dict[tuple[str, bool], EntryGroup]] = defaultdict(dict)
        for table in tables:
            for entry in sorted(table.entries, key=lambda entry: entry.span is not None):
                groups = self.groups[(table.gpu.target, *manifest.choices_of(entry.problem).values())]
                group = EntryGroup(table.gpu, entry.estimated, [], manifest.sizes)
                groups.setdefault((table.gpu.name, entry.estimated), group).entries.append(entry)
        # With a compiler at hand: its own, for choices that borrow, and the plain kernel's if this one is specialised.
        self.donors: list[Lookup] = []
        self._other_targets = {table.gpu.target for table in tables}

    def choices(self, case: Case, gpu: GpuModel, sms: int | None) -> Iterator[Selection]:
        """Every legal choice, best first, and then an error. `case.gpu` is `gpu` capped to `sms`."""
        cap = gpu.cap(sms)
        selectors = self._manifest.selectors
        if not self.batch_invariant:
            return self._choices(case, gpu, cap, selectors, lambda _: True)
        # Nothing that this choice rests on depends on the real batch.
        others = [name for name in selectors if name not in self._manifest.batch_sizes]
        anchor = next(self._choices(at_probe(case), gpu, cap, others, lambda c: c.order is not None)).candidate
        return self._choices(case, gpu, cap, selectors, lambda c: c.order == anchor.order, [anchor])

    def _choices(
        self,
        case: Case,
        gpu: GpuModel,
        cap: int | None,
        selectors: Collection[str],
        admits: Callable[[Candidate], bool],
        anchor: Sequence[Candidate] = (),
    ) -> Iterator[Selection]:
        passed_over = None
        seen: set[Candidate] = set()
        for group in self.groups_for(case.problem, gpu):
            entries = self._nearest(group, case, cap, selectors)
            if not entries:
                passed_over = passed_over or f"the problem is outside the range that is tuned for {group.gpu.name}"
            for entry in (entry for entry in entries if entry.candidate not in seen):
                seen.add(entry.candidate)
                if not admits(entry.candidate):
                    passed_over = passed_over or f"the entry for {entry} would break batch invariance"
                    continue
                try:
                    plan = make_plan(case, entry.candidate)
                except IllegalConfig as illegal:
                    passed_over = passed_over or f"the entry for {entry} is not legal here: {illegal}"
                    continue
                exact = entry.sms == cap and all(entry.serves(name, case.problem[name]) for name in selectors)
                yield Selection(entry.candidate, plan, *_describe(group, entry, exact, gpu), entry)
        yield from (choice for choice in self._inherited(case, gpu, cap, selectors) if admits(choice.candidate))
        if passed_over is None and self._other_targets and gpu.target not in self._other_targets:
            passed_over = f"the tables are for {', '.join(sorted(self._other_targets))}, not {gpu.target}"
        refusals: dict[str, IllegalConfig] = {}
        for candidate in filter(admits, itertools.chain(self._fallbacks(case), anchor, self._spares(case))):
            try:
                plan = make_plan(case, candidate)
            except IllegalConfig as illegal:
                refusals.setdefault(candidate.variant.name, illegal)
                continue
            yield Selection(candidate, plan, "default", passed_over or f"no table covers this problem on {gpu.name}")
        why = "; ".join(f"{variant}: {illegal}" for variant, illegal in refusals.items())
        supported = dict.fromkeys(name for variant in self._manifest.variants.values() for name in variant.targets)
        kind = "batch-invariant config" if self.batch_invariant else "config"
        raise InputError(
            f"{case}: no {kind} can run this on {gpu.target}: {why or 'it needs ' + ' or '.join(supported)}"
        )

    def _inherited(self, case: Case, gpu: GpuModel, cap: int | None, selectors: Collection[str]) -> Iterator[Selection]:
        for donor, group in self._lent(case.problem, gpu):
            for entry in donor._nearest(group, case, cap, selectors):
                candidate = self._own(entry.candidate)
                with suppress(IllegalConfig):
                    kernel = "" if donor is self else f"the plain {donor._manifest.name} "
                    reason = f"chosen for {kernel}{entry} on {group.gpu.name}"
                    yield Selection(candidate, make_plan(case, candidate), "borrowed", reason)

    def _lent(self, problem: Problem, gpu: GpuModel) -> Iterator[tuple["Lookup", EntryGroup]]:
        usual = {**problem, **{name: key.choices[0] for name, key in self._manifest.problem.items() if key.borrows}}
        for donor in self.donors:
            for alike in [problem] * (donor is not self) + [usual] * (usual != problem):
                yield from ((donor, group) for group in donor.groups_for(alike, gpu))

    def _own(self, inherited: Candidate) -> Candidate:
        return Candidate(self._manifest.variants[inherited.variant.name], inherited.config)

    def tuned(self, problem: Problem, gpu: GpuModel) -> list[Candidate]:
        """Every config that the tables can give for these compile-time choices."""
        own = [entry.candidate for group in self.groups_for(problem, gpu) for entry in group.entries]
        return own + [self._own(entry.candidate) for _, group in self._lent(problem, gpu) for entry in group.entries]

    def groups_for(self, problem: Problem, gpu: GpuModel) -> list[EntryGroup]:
        """This model's measurements; other models', the most alike first; estimates for this model, then its target."""
        groups = self.groups.get((gpu.target, *self._manifest.choices_of(problem).values()), {}).values()
        usable = [group for group in groups if not group.estimated or group.gpu.name in (gpu.name, gpu.target)]
        return sorted(usable, key=lambda s: (s.estimated, s.gpu.name != gpu.name, abs(s.gpu.sms - gpu.sms), s.gpu.name))

    def _nearest(self, group: EntryGroup, case: Case, cap: int | None, selectors: Collection[str]) -> list[Entry]:
        closest = {name: np.clip(case.problem[name], *group.bounds[name]) for name in self._manifest.sizes}
        for name in selectors:
            size, bounds = float(max(int(case.problem[name]), 1)), group.bounds[name]
            if size * RANGE_SLACK < max(bounds.min(), 1) or size > max(bounds.max(), 1) * RANGE_SLACK:
                return []
        zeros = np.zeros(len(group.entries))
        far = zeros + distance([case.problem[name] for name in selectors], [closest[name] for name in selectors])
        differs = np.any([zeros, *(own != case.problem[name] for name, own in closest.items())], axis=0)
        return [group.entries[index] for index in np.lexsort((differs, group.caps != (cap or 0), far)).tolist()]


def at_probe(case: Case) -> Case:
    """The same call with a batch of PROBE_BATCH, for judging legality only."""
    return replace(case, problem={**case.problem, **dict.fromkeys(case.manifest.batch_sizes, PROBE_BATCH)})


def distance(wanted: Iterable[Any], tuned: Iterable[Any]) -> Any:
    """The product of the sizes' ratios, squared where the tuned size is the smaller. Tuned sizes may be arrays.

    A config for a larger problem wastes part of a tile at worst. One for a smaller problem repeats its loads.
    """
    product: Any = 1.0
    for pair in zip(wanted, tuned, strict=True):
        size, own = (np.maximum(each, 1.0) for each in pair)
        product = product * np.where(own >= size, own / size, (size / own) * (size / own))
    return product


def _describe(group: EntryGroup, entry: Entry, exact: bool, gpu: GpuModel) -> tuple[Source, str]:
    own = f"the range {entry.span.axis}={entry.span}" if entry.span else "this problem"
    which = own if exact else f"the neighbour {entry}"
    if group.estimated:
        return "estimate", f"estimated, not measured, for {which} on {group.gpu.name}"
    if group.gpu.name != gpu.name:
        return "borrowed", f"tuned for {which} on {group.gpu.name}, not on {gpu.name}"
    return "exact" if exact else "neighbour", f"tuned for {which} on {gpu.name}"
