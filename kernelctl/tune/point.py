"""Tuning one problem."""

import math
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property

from kernelctl.measure.results import Timing
from kernelctl.spec.manifest import Candidate
from kernelctl.spec.plan import Illegal, Plan, make_plan
from kernelctl.spec.space import Space
from kernelctl.spec.table import Entry
from kernelctl.spec.workload import Task
from kernelctl.tune.explore import SAMPLE
from kernelctl.tune.field import default_in, resource_usage
from kernelctl.tune.job import OUT_OF_TIME, Admits, Job, Sample, Workshop
from kernelctl.tune.outcome import Outcome
from kernelctl.tune.stop import Stop


class PointJob(Job):
    def __init__(self, shop: Workshop, task: Task, entries: Sequence[Entry]) -> None:
        super().__init__(shop, task)
        self.case.check_contract()
        key = (*task.problem.values(), self.sms or 0)
        self._incumbent = next((entry for entry in entries if entry.key == key), None)
        self._slowdown: float | None = None
        self._is_held = False
        if self.case.is_empty:
            self.ended = Outcome(self.case, "skipped", "its outputs are empty, so nothing is ever launched")

    @cached_property
    def _entrants(self) -> tuple[Space, dict[Candidate, Plan]]:
        space, field = self.shop.field(self.case)
        if self._incumbent and not self._incumbent.estimated and self.shop.settings.subset.is_whole:
            try:
                field.setdefault(self._incumbent.candidate, make_plan(self.case, self._incumbent.candidate))
            except Illegal:
                self._incumbent = None
        return space, field

    @cached_property
    def _stop(self) -> Stop:
        return Stop(self.shop, self.case)

    def size(self) -> int:
        budget = self.shop.settings.budget
        return (
            int(min(budget.count, self.shop.settings.subset.space(self.case).size))
            if budget
            else len(self._entrants[1])
        )

    def start_compiling(self) -> None:
        for plan in self._entrants[1].values():
            self.shop.pool.start(plan)

    def survey(self, problems_left: int) -> None:
        (space, field), stop, budget = self._entrants, self._stop, self.shop.settings.budget

        def trial(candidate: Candidate) -> float | None:
            us = stop.trial(candidate, field[candidate])
            self.shop.progress.advance(self.case, stop.best_us)
            return us

        first = [candidate for candidate in self._seeds() if candidate]
        with self.shop.attending(self.case):
            self.shop.search(
                self.case, space, field, first, trial, budget.search_ends(problems_left) if budget else math.inf
            )

    def tried(self) -> list[Candidate]:
        return list(self._stop.times())

    def losses(self, groups: Sequence[Sequence[Candidate]]) -> list[float]:
        times = self._stop.times()
        return [
            math.log(min(map(times.__getitem__, group), default=math.inf) / min(times.values())) for group in groups
        ]

    def hold(self, admits: Admits) -> None:
        self._stop.hold(admits)
        self._is_held = True

    def samples(self) -> list[Sample]:
        contest = self._stop.contest
        return [Sample(contest, self._winner, self.task.weight)] if contest and self._winner else []

    def keep(self, kept: Sequence[Candidate], chosen: Sequence[tuple[Candidate, float]]) -> None:
        for self._winner, slowdown in chosen:
            self._slowdown = slowdown * (self._slowdown or 1)

    def finish(self, problems_left: int) -> Outcome:
        (space, field), stop, winner = self._entrants, self._stop, self._winner
        tried = stop.tried
        outcome = Outcome(self.case, "failed", results=stop.results, notes=stop.notes(), measured=stop.measured)
        is_cut = not field.keys() <= tried or bool(self.shop.settings.budget and len(tried) < space.size > SAMPLE)
        if not tried:
            return Outcome(self.case, "skipped", OUT_OF_TIME)
        if winner is None:
            reason = f"none of the {len(tried)} configs within the budget works" if is_cut else "no config works"
            return replace(outcome, reason=reason)
        entry = self._entry(self.case, winner, stop.builds[winner], len(tried), stop.results, self._seeds()[1])
        if is_cut and not _supersedes(entry, self._incumbent, tried):
            entry = replace(entry, partial=True)
        outcome.status, outcome.entry, outcome.usage = "estimated", entry, resource_usage(stop.builds[winner])
        if isinstance(timing := stop.results.get(winner), Timing):
            outcome.status, outcome.weight, outcome.slowdown = "measured", self.task.weight, self._slowdown
            outcome.usage = {**outcome.usage, "occupancy": timing.occupancy, "resident_clusters": timing.clusters}
        if self._incumbent and not self._incumbent.yields_to(entry):
            outcome.reason = "the table keeps its entry, which comes from a fuller tune"
        return outcome

    def _seeds(self) -> tuple[Candidate | None, Candidate | None]:
        """The table's config and the default."""
        default, incumbent = default_in(self.case, self._entrants[1]), self._incumbent
        return incumbent.candidate if incumbent and not incumbent.estimated else None, default

    @cached_property
    def _winner(self) -> Candidate | None:
        (incumbent, default), contest, times = self._seeds(), self._stop.contest, self._stop.times()
        if contest is None:
            return min(times, key=lambda c: (times[c], c != default), default=None)
        with self.shop.attending(self.case):
            while (winner := contest.decide(default, incumbent, list(self._entrants[1]))) and self._is_held:
                if price := self._stop.price(winner):
                    self._slowdown = price
                    break
        return winner


def _supersedes(entry: Entry, incumbent: Entry | None, tried: Set[Candidate]) -> bool:
    """A search that met the winner of a full tune, and beat or refreshed it, stands as high as that tune did."""
    if incumbent is None or incumbent.partial or incumbent.estimated or incumbent.candidate not in tried:
        return False
    return (entry.cubins, entry.launch) != (incumbent.cubins, incumbent.launch)
