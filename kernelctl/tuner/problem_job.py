"""Tuning one problem."""

import math
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property

from kernelctl.measure.results import Timing
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.spec.space import Space
from kernelctl.spec.tables.table import Entry
from kernelctl.spec.workload import Task
from kernelctl.tuner.candidates import default_in, resource_usage
from kernelctl.tuner.evaluator import Evaluator
from kernelctl.tuner.job import OUT_OF_TIME, ConfigFilter, TuneContext, TuneJob, WeightedProblem
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.search.loop import SAMPLE


class ProblemJob(TuneJob):
    def __init__(self, context: TuneContext, task: Task, entries: Sequence[Entry]) -> None:
        super().__init__(context, task)
        self.case.check_contract()
        key = (*task.problem.values(), self.sms or 0)
        self._incumbent = next((entry for entry in entries if entry.key == key), None)
        self._slowdown: float | None = None
        self._is_held = False
        if self.case.is_empty:
            self.ended = TuneResult(self.case, "skipped", "its outputs are empty, so nothing is ever launched")

    @cached_property
    def _entrants(self) -> tuple[Space, dict[Candidate, Plan]]:
        space, plans = self.context.plans(self.case)
        if self._incumbent and not self._incumbent.estimated and self.context.options.space_filter.is_whole:
            try:
                plans.setdefault(self._incumbent.candidate, make_plan(self.case, self._incumbent.candidate))
            except IllegalConfig:
                self._incumbent = None
        return space, plans

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.context, self.case)

    def size(self) -> int:
        budget = self.context.options.budget
        return (
            int(min(budget.count, self.context.options.space_filter.space(self.case).size))
            if budget
            else len(self._entrants[1])
        )

    def start_compiling(self) -> None:
        for plan in self._entrants[1].values():
            self.context.pool.start(plan)

    def survey(self, problems_left: int) -> None:
        (space, plans), evaluator, budget = self._entrants, self._evaluator, self.context.options.budget

        def trial(candidate: Candidate) -> float | None:
            us = evaluator.trial(candidate, plans[candidate])
            self.context.progress.advance(self.case, evaluator.best_us)
            return us

        first = [candidate for candidate in self._baselines() if candidate]
        with self.context.attending(self.case):
            self.context.search(
                self.case, space, plans, first, trial, budget.search_ends(problems_left) if budget else math.inf
            )

    def tried(self) -> list[Candidate]:
        return list(self._evaluator.times())

    def losses(self, groups: Sequence[Sequence[Candidate]]) -> list[float]:
        times = self._evaluator.times()
        return [
            math.log(min(map(times.__getitem__, group), default=math.inf) / min(times.values())) for group in groups
        ]

    def hold(self, admits: ConfigFilter) -> None:
        self._evaluator.hold(admits)
        self._is_held = True

    def samples(self) -> list[WeightedProblem]:
        race = self._evaluator.race
        return [WeightedProblem(race, self._winner, self.task.weight)] if race and self._winner else []

    def keep(self, kept: Sequence[Candidate], chosen: Sequence[tuple[Candidate, float]]) -> None:
        for self._winner, slowdown in chosen:
            self._slowdown = slowdown * (self._slowdown or 1)

    def finish(self, problems_left: int) -> TuneResult:
        (space, plans), evaluator, winner = self._entrants, self._evaluator, self._winner
        tried = evaluator.tried
        outcome = TuneResult(
            self.case, "failed", results=evaluator.results, notes=evaluator.notes(), measured=evaluator.measured
        )
        is_cut = not plans.keys() <= tried or bool(self.context.options.budget and len(tried) < space.size > SAMPLE)
        if not tried:
            return TuneResult(self.case, "skipped", OUT_OF_TIME)
        if winner is None:
            reason = f"none of the {len(tried)} configs within the budget works" if is_cut else "no config works"
            return replace(outcome, reason=reason)
        entry = self._entry(
            self.case, winner, evaluator.builds[winner], len(tried), evaluator.results, self._baselines()[1]
        )
        if is_cut and not _supersedes(entry, self._incumbent, tried):
            entry = replace(entry, partial=True)
        outcome.status, outcome.entry, outcome.usage = "estimated", entry, resource_usage(evaluator.builds[winner])
        if isinstance(timing := evaluator.results.get(winner), Timing):
            outcome.status, outcome.weight, outcome.slowdown = "measured", self.task.weight, self._slowdown
            outcome.usage = {**outcome.usage, "occupancy": timing.occupancy, "resident_clusters": timing.clusters}
        if self._incumbent and not self._incumbent.yields_to(entry):
            outcome.reason = "the table keeps its entry, which comes from a fuller tune"
        return outcome

    def _baselines(self) -> tuple[Candidate | None, Candidate | None]:
        """The table's config and the default."""
        default, incumbent = default_in(self.case, self._entrants[1]), self._incumbent
        return incumbent.candidate if incumbent and not incumbent.estimated else None, default

    @cached_property
    def _winner(self) -> Candidate | None:
        (incumbent, default), race, times = self._baselines(), self._evaluator.race, self._evaluator.times()
        if race is None:
            return min(times, key=lambda c: (times[c], c != default), default=None)
        with self.context.attending(self.case):
            while (winner := race.decide(default, incumbent, list(self._entrants[1]))) and self._is_held:
                if price := self._evaluator.price(winner):
                    self._slowdown = price
                    break
        return winner


def _supersedes(entry: Entry, incumbent: Entry | None, tried: Set[Candidate]) -> bool:
    """A search that met the winner of a full tune, and beat or refreshed it, stands as high as that tune did."""
    if incumbent is None or incumbent.partial or incumbent.estimated or incumbent.candidate not in tried:
        return False
    return (entry.cubins, entry.launch) != (incumbent.cubins, incumbent.launch)
