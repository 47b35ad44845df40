"""Which config runs a case, and why. The C++ header follows the same order: build/dispatch.h."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from kernelctl.errors import InputError
from kernelctl.spec.manifest import Candidate, Manifest, Problem
from kernelctl.spec.plan import Illegal, Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.table import Entry, Table
from kernelctl.spec.target import Gpu

Source = Literal["exact", "neighbour", "borrowed", "estimate", "default"]

# A tuned range reaches this far past its smallest and largest size.
RANGE_SLACK = 1.5


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    plan: Plan
    source: Source
    reason: str
    entry: Entry | None = None

    def to_json(self) -> dict[str, Any]:
        return {**self.candidate.to_json(), "source": self.source, "reason": self.reason}


@dataclass(frozen=True)
class Shelf:
    """Entries that are searched together: those of one GPU model and one set of compile-time choices."""

    gpu: Gpu
    estimated: bool
    entries: list[Entry]


class Lookup:
    def __init__(
        self, manifest: Manifest, tables: Sequence[Table], fallbacks: Callable[[Case], Iterable[Candidate]]
    ) -> None:
        """Where two tables have an entry for one problem, the earlier table's comes first."""
        self._manifest, self._fallbacks = manifest, fallbacks
        self.shelves: dict[tuple[Any, ...], dict[tuple[str, bool], Shelf]] = defaultdict(dict)
        for table in tables:
            for entry in table.entries:
                shelves = self.shelves[(table.gpu.target, *manifest.choices_of(entry.problem).values())]
                shelf = Shelf(table.gpu, entry.estimated, [])
                shelves.setdefault((table.gpu.name, entry.estimated), shelf).entries.append(entry)
        self.parent: Lookup | None = None  # of a specialised kernel: the plain one's, whose configs it can borrow
        self._other_targets = {table.gpu.target for table in tables}

    def choices(self, case: Case, gpu: Gpu, sms: int | None) -> Iterator[Choice]:
        """Every legal choice, best first, and then an error. `case.gpu` is `gpu` capped to `sms`."""
        cap = sms if sms and sms < gpu.sms else None
        passed_over = None
        for shelf in self.shelves_for(case.problem, gpu):
            entries = self._nearest(shelf, case, cap)
            if not entries:
                passed_over = passed_over or f"the problem is outside the range that is tuned for {shelf.gpu.name}"
            for entry in entries:
                try:
                    plan = make_plan(case, entry.candidate)
                except Illegal as illegal:
                    passed_over = passed_over or f"the entry for {entry} is not legal here: {illegal}"
                    continue
                exact = entry.sms == cap and all(entry.problem[n] == case.problem[n] for n in self._manifest.selectors)
                yield Choice(entry.candidate, plan, *_describe(shelf, entry, exact, gpu), entry)
        yield from self._inherited(case, gpu, cap)
        if passed_over is None and self._other_targets and gpu.target not in self._other_targets:
            passed_over = f"the tables are for {', '.join(sorted(self._other_targets))}, not {gpu.target}"
        refusals: dict[str, Illegal] = {}
        for candidate in self._fallbacks(case):
            try:
                plan = make_plan(case, candidate)
            except Illegal as illegal:
                refusals.setdefault(candidate.variant.name, illegal)
                continue
            yield Choice(candidate, plan, "default", passed_over or f"no table covers this problem on {gpu.name}")
        why = "; ".join(f"{variant}: {illegal}" for variant, illegal in refusals.items())
        supported = dict.fromkeys(name for variant in self._manifest.variants.values() for name in variant.targets)
        raise InputError(
            f"{case}: no config can run this on {gpu.target}: {why or 'it needs ' + ' or '.join(supported)}"
        )

    def _inherited(self, case: Case, gpu: Gpu, cap: int | None) -> Iterator[Choice]:
        if (parent := self.parent) is None:
            return
        for shelf in parent.shelves_for(case.problem, gpu):
            for entry in parent._nearest(shelf, case, cap):
                candidate = self._own(entry.candidate)
                with suppress(Illegal):
                    reason = f"chosen for the plain {parent._manifest.name} {entry} on {shelf.gpu.name}"
                    yield Choice(candidate, make_plan(case, candidate), "borrowed", reason)

    def _own(self, inherited: Candidate) -> Candidate:
        return Candidate(self._manifest.variants[inherited.variant.name], inherited.config)

    def tuned(self, problem: Problem, gpu: Gpu) -> list[Candidate]:
        """Every config that the tables can give for these compile-time choices."""
        own = [entry.candidate for shelf in self.shelves_for(problem, gpu) for entry in shelf.entries]
        return own + [self._own(each) for each in (self.parent.tuned(problem, gpu) if self.parent else [])]

    def shelves_for(self, problem: Problem, gpu: Gpu) -> list[Shelf]:
        """This model's measurements; other models', the most alike first; estimates for this model, then its target."""
        shelves = self.shelves.get((gpu.target, *self._manifest.choices_of(problem).values()), {}).values()
        usable = [shelf for shelf in shelves if not shelf.estimated or shelf.gpu.name in (gpu.name, gpu.target)]
        return sorted(usable, key=lambda s: (s.estimated, s.gpu.name != gpu.name, abs(s.gpu.sms - gpu.sms), s.gpu.name))

    def _nearest(self, shelf: Shelf, case: Case, cap: int | None) -> list[Entry]:
        def sizes(problem: Any) -> list[float]:
            return [float(max(problem[name], 1)) for name in self._manifest.selectors]

        wanted = sizes(case.problem)
        tuned = [sizes(entry.problem) for entry in shelf.entries]
        for size, column in zip(wanted, zip(*tuned, strict=True), strict=True):
            if size * RANGE_SLACK < min(column) or size > max(column) * RANGE_SLACK:
                return []
        ranks = [
            (distance(wanted, own), entry.sms != cap, entry.problem != case.problem)
            for entry, own in zip(shelf.entries, tuned, strict=True)
        ]
        return [shelf.entries[index] for index in sorted(range(len(ranks)), key=ranks.__getitem__)]


def distance(wanted: Sequence[float], tuned: Sequence[float]) -> float:
    """The product of the sizes' ratios, squared where the tuned size is the smaller.

    A config for a larger problem wastes part of a tile at worst. One for a smaller problem repeats its loads.
    """
    product = 1.0
    for size, own in zip(wanted, tuned, strict=True):
        product *= own / size if own >= size else (size / own) * (size / own)
    return product


def _describe(shelf: Shelf, entry: Entry, exact: bool, gpu: Gpu) -> tuple[Source, str]:
    which = "this problem" if exact else f"the neighbour {entry}"
    if shelf.estimated:
        return "estimate", f"estimated, not measured, for {which} on {shelf.gpu.name}"
    if shelf.gpu.name != gpu.name:
        return "borrowed", f"tuned for {which} on {shelf.gpu.name}, not on {gpu.name}"
    return "exact" if exact else "neighbour", f"tuned for {which} on {gpu.name}"
