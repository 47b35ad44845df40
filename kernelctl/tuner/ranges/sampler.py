"""This module times configs at the points of a range, and passes the times to the model and the failures on."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace

from kernelctl.measure.results import Fault
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.tuner.candidates import resource_usage
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.base import SHORT_COMPARISON, Evaluator
from kernelctl.tuner.ranges.candidates import RangeCandidates
from kernelctl.tuner.ranges.model import RangeModel
from kernelctl.tuner.ranges.size_grid import SizeGrid
from kernelctl.tuner.result import ValidationPoint
from kernelctl.tuner.search.loop import SAMPLE

FINALISTS = 3
MIN_CHECKS, MAX_CHECKS = 3, 8  # of one range


class RangeSampler:
    """A `RangeSampler` has an evaluator for each point of a range that it has visited."""

    def __init__(self, context: TuneContext, grid: SizeGrid, candidates: RangeCandidates, model: RangeModel) -> None:
        self._context, self._grid, self._candidates, self._model = context, grid, candidates, model
        self._axis = grid.size_range.axis
        self.known_faults: Mapping[Candidate, Fault] = {}
        self.evaluators: dict[int, Evaluator] = {}  # by point
        self.validators: list[Evaluator] = []  # those at sizes that were not tuned
        self.shortfall: str | None = None  # why points were given up
        self.is_cut_short = False  # a search has left configs untried

    def evaluator(self, point: int) -> Evaluator:
        if point not in self.evaluators:
            self.evaluators[point] = self._context.backend.evaluator(self._grid.cases[point], self.known_faults)
        return self.evaluators[point]

    def visit(self, point: int, configs: Iterable[Candidate], is_final: bool = False) -> None:
        """Time the configs briefly. If the visit is final, the first and the fastest are then timed again in turn."""
        evaluator, plans = self.evaluator(point), self._candidates.plans(point, dict.fromkeys(configs))
        backend, tried = self._context.backend, evaluator.tried
        try:
            with backend.reserving(evaluator.case):
                new = [config for config in plans if config not in tried]
                list(backend.each_config(lambda config: self._trial(evaluator, config, plans[config]), new))
                if is_final:
                    evaluator.compare(_leaders(evaluator, list(plans)), SHORT_COMPARISON)
        except ProblemTooLarge as error:
            self._back_off(point, error)
            return
        self.learn(point, plans)

    def search(self, point: int, ends: float) -> None:
        """Visit a point, and let the budget's search choose the configs."""
        evaluator, candidates = self.evaluator(point), self._candidates
        first = self._model.predictions(candidates.allowed, slice(0, candidates.end)).rivals(point)[:FINALISTS]
        case, (space, plans) = evaluator.case, self._context.plans(evaluator.case)
        try:
            with self._context.backend.reserving(case):
                self._context.search(case, space, plans, first, lambda c: self._trial(evaluator, c, plans[c]), ends)
        except ProblemTooLarge as error:
            self._back_off(point, error)
            return
        tried = evaluator.tried
        self.is_cut_short |= not plans.keys() <= tried or len(tried) < space.size > SAMPLE
        found = [config for config in plans if config in tried]
        candidates.admit(found)
        self.learn(point, found)

    def learn(self, point: int, configs: Iterable[Candidate]) -> None:
        """Give the model these configs' times at a point, and strike those that failed."""
        evaluator = self.evaluators[point]
        self._strike_failures(evaluator)
        times = evaluator.times()
        timed = {config: times[config] for config in configs if config in times}
        self._model.learn(point, timed, lambda config: resource_usage(evaluator.compiled[config])["occupancy"])

    def give_up(self, point: int, reason: str) -> None:
        """Leave the range untuned from this point on."""
        if point < self._candidates.end:
            self._candidates.end, self.shortfall = point, reason

    def validate(self, case: Case, config: Candidate, ends: float) -> ValidationPoint | None:
        """Time the config against all that compete at a size that was not tuned. Return None if it fails there."""
        context, plan = self._context, make_plan(case, config)
        evaluator, (space, plans) = context.backend.evaluator(case, self.known_faults), context.plans(case)
        self.validators.append(evaluator)
        evaluator.screen(config, plan)
        search_ends = time.monotonic() + (ends - time.monotonic()) / MIN_CHECKS

        def trial(each: Candidate) -> float | None:
            context.progress.advance(case, evaluator.best_us, 0)
            return evaluator.screen(each, plans[each], is_brief=not context.options.thorough)

        context.search(case, space, plans, [config], trial, search_ends)
        times = evaluator.compare(_leaders(evaluator, [config, *plans]), SHORT_COMPARISON)
        self._strike_failures(evaluator)
        if config not in times:
            return None
        return ValidationPoint(int(case.problem[self._axis]), times[config], min(times.values()), len(evaluator.tried))

    def _trial(self, evaluator: Evaluator, config: Candidate, plan: Plan) -> float | None:
        is_new = bool(self._context.budget) or config not in self._model.config_models
        us = evaluator.screen(config, plan, is_brief=not self._context.options.thorough)
        self._context.progress.advance(evaluator.case, evaluator.best_us, int(is_new))
        return us

    def _strike_failures(self, evaluator: Evaluator) -> None:
        size = f"{self._axis}={evaluator.case.problem[self._axis]}"
        for config, fault in evaluator.faults().items():
            self._candidates.strike(config, replace(fault, detail=f"at {size}: {fault.detail}"))

    def _back_off(self, point: int, error: ProblemTooLarge) -> None:
        below = max((each for each in self._grid.log_spaced(4) if each < point), default=-1)
        self.give_up(below + 1, f"too large for the card: {error}")


def _leaders(evaluator: Evaluator, configs: list[Candidate]) -> list[Candidate]:
    """Return the first of the configs that works, and the fastest."""
    times = evaluator.times()
    working = [config for config in configs if config in times]
    return list(dict.fromkeys([*working[:1], *sorted(working, key=times.__getitem__)]))[:FINALISTS]
