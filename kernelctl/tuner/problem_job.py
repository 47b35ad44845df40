"""This module tunes one problem."""

import math
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property

from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.spec.space import Space
from kernelctl.spec.workload import Task
from kernelctl.tuner.candidates import default_in, resource_usage
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.base import ConfigFilter, Evaluator
from kernelctl.tuner.job import OUT_OF_TIME, TuneJob, WeightedProblem
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.search.loop import SAMPLE
from kernelctl.tuner.table_update import TableUpdate
from kernelctl.wording import agreeing


class ProblemJob(TuneJob):
    """A `ProblemJob` screens a problem's configs, and then has its evaluator pick the winner."""

    def __init__(self, context: TuneContext, task: Task, table: TableUpdate) -> None:
        super().__init__(context, task, table)
        self.case.check_contract()
        self._incumbent = table.entry_for(task.problem, self.sms)
        self._slowdown: float | None = None
        self._is_restricted = False
        if self.case.is_empty:
            self.ended = TuneResult(self.case, "skipped", "its outputs are empty, so nothing is ever launched")

    @cached_property
    def _candidates(self) -> tuple[Space, dict[Candidate, Plan]]:
        """Return the space and its configs' plans. The table's config competes even if `consider` leaves it out."""
        space, plans = self.context.plans(self.case)
        if self._incumbent and not self._incumbent.estimated and self.context.space_filter.is_whole:
            try:
                plans.setdefault(self._incumbent.candidate, make_plan(self.case, self._incumbent.candidate))
            except IllegalConfig:
                self._incumbent = None
        return space, plans

    @cached_property
    def _evaluator(self) -> Evaluator:
        return self.context.backend.evaluator(self.case, self.table.verifier.known_faults(self.case))

    def size(self) -> int:
        if budget := self.context.budget:
            return int(min(budget.count, self.context.space_filter.space(self.case).size))
        return len(self._candidates[1])

    def start_compiling(self) -> None:
        for plan in self._candidates[1].values():
            self.context.pool.start(plan)

    def screen(self, problems_left: int) -> None:
        (space, plans), evaluator, context = self._candidates, self._evaluator, self.context

        def trial(candidate: Candidate) -> float | None:
            us = evaluator.screen(candidate, plans[candidate])
            context.progress.advance(self.case, evaluator.best_us)
            return us

        first = [candidate for candidate in self._baselines() if candidate]
        ends = context.budget.search_ends(problems_left) if context.budget else math.inf
        with context.backend.reserving(self.case):
            context.search(self.case, space, plans, first, trial, ends)

    def working_configs(self) -> list[Candidate]:
        return list(self._evaluator.times())

    def losses(self, groups: Sequence[Sequence[Candidate]]) -> list[float]:
        times = self._evaluator.times()
        best = min(times.values())
        return [math.log(min((times[config] for config in group), default=math.inf) / best) for group in groups]

    def restrict(self, admits: ConfigFilter) -> None:
        self._evaluator.restrict(admits)
        self._is_restricted = True

    def weighted_problems(self) -> list[WeightedProblem]:
        return [WeightedProblem(self._evaluator, self._winner, self.task.weight)] if self._winner else []

    def keep(self, kept: Sequence[Candidate], chosen: Sequence[tuple[Candidate, float]]) -> None:
        for self._winner, slowdown in chosen:
            self._slowdown = slowdown * (self._slowdown or 1)

    def finish(self, problems_left: int) -> TuneResult:
        (space, plans), evaluator, winner = self._candidates, self._evaluator, self._winner
        if not (tried := evaluator.tried):
            return TuneResult(self.case, "skipped", OUT_OF_TIME)
        result = TuneResult(self.case, "failed", results=evaluator.results, notes=evaluator.notes())
        result.measured = evaluator.measured
        is_cut_short = not plans.keys() <= tried or bool(self.context.budget and len(tried) < space.size > SAMPLE)
        if winner is None:
            several = f"none of the {len(tried)} configs within the budget works"
            reason = agreeing(len(tried), "the 1 config within the budget does not work", several)
            return replace(result, reason=reason if is_cut_short else "no config works")
        entry = self._entry(evaluator, winner, len(tried), self._baselines()[1])
        if is_cut_short and not _supersedes(entry, self._incumbent, tried):
            entry = replace(entry, partial=True)
        result.status, result.entry = self.context.backend.status, entry
        result.usage = resource_usage(evaluator.compiled[winner])
        if timing := evaluator.timing(winner):
            result.weight, result.slowdown = self.task.weight, self._slowdown
            result.usage = {**result.usage, "occupancy": timing.occupancy, "resident_clusters": timing.clusters}
        incumbent = self._incumbent
        if incumbent and not incumbent.yields_to(entry) and (not timing or incumbent.candidate not in result.faults):
            result.reason = "the table keeps its entry, which comes from a fuller tune"
        return result

    def evaluators(self) -> list[Evaluator]:
        return [self._evaluator]

    def _baselines(self) -> tuple[Candidate | None, Candidate | None]:
        """Return the table's config and the default."""
        default, incumbent = default_in(self.case, self._candidates[1]), self._incumbent
        return incumbent.candidate if incumbent and not incumbent.estimated else None, default

    @cached_property
    def _winner(self) -> Candidate | None:
        (incumbent, default), evaluator = self._baselines(), self._evaluator
        with self.context.backend.reserving(self.case):
            while (winner := evaluator.winner(default, incumbent, list(self._candidates[1]))) and self._is_restricted:
                if slowdown := evaluator.cost_of_restriction(winner):
                    self._slowdown = slowdown
                    break
        return winner


def _supersedes(entry: Entry, incumbent: Entry | None, tried: Set[Candidate]) -> bool:
    """Return whether a search timed the winner of a full tune, and beat or refreshed it. It is then not `partial`."""
    if incumbent is None or incumbent.partial or incumbent.estimated or incumbent.candidate not in tried:
        return False
    return any(getattr(entry, key) != getattr(incumbent, key) for key in ("cubins", "symbols", "launch", "method"))
