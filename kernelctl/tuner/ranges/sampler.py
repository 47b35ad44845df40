"""Timing configs at the sizes of a range. The forecast learns the times, and the roster the failures."""

import time
from collections.abc import Iterable
from dataclasses import replace

from kernelctl.measure.results import Fault
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.tuner.candidates import resource_usage
from kernelctl.tuner.evaluator import Evaluator
from kernelctl.tuner.job import TuneContext
from kernelctl.tuner.ranges.candidates import RangeCandidates
from kernelctl.tuner.ranges.model import RangeModel
from kernelctl.tuner.ranges.size_grid import SizeGrid
from kernelctl.tuner.result import ValidationPoint
from kernelctl.tuner.search.loop import SAMPLE

FINALISTS = 3
MIN_CHECKS, MAX_CHECKS = 3, 8  # of one range


class RangeSampler:
    def __init__(
        self, context: TuneContext, axis: str, size_grid: SizeGrid, candidates: RangeCandidates, model: RangeModel
    ) -> None:
        self._context, self._axis, self._size_grid, self._candidates, self._model = (
            context,
            axis,
            size_grid,
            candidates,
            model,
        )
        self.evaluators: dict[int, Evaluator] = {}  # by point
        self.checked: list[Evaluator] = []  # at sizes that were not tuned
        self.shortfall: str | None = None  # why points were given up
        self.is_cut = False  # a search has left configs untried

    def evaluator(self, point: int) -> Evaluator:
        if point not in self.evaluators:
            self.evaluators[point] = Evaluator(self._context, self._size_grid.cases[point])
        return self.evaluators[point]

    def visit(self, point: int, configs: Iterable[Candidate], is_final: bool = False) -> None:
        """Time the configs briefly. If it is final, the fastest of them and the first then meet in a heat."""
        evaluator, plans = self.evaluator(point), self._candidates.plans(point, dict.fromkeys(configs))
        try:
            with self._context.attending(evaluator.case):
                new = [config for config in plans if config not in evaluator.tried]
                list(self._context.spread(lambda config: self._trial(evaluator, config, plans[config]), new))
                if is_final:
                    evaluator.sprint(_leaders(evaluator, list(plans)))
        except ProblemTooLarge as error:
            self._back_off(point, error)
            return
        self.learn(point, plans)

    def search(self, point: int, ends: float) -> None:
        """A visit that the budget's search leads."""
        evaluator, candidates = self.evaluator(point), self._candidates
        rivals = self._model.predictions(candidates.allowed, slice(0, candidates.reach)).rivals(point)
        space, plans = self._context.plans(evaluator.case)
        try:
            with self._context.attending(evaluator.case):
                self._context.search(
                    evaluator.case,
                    space,
                    plans,
                    rivals[:FINALISTS],
                    lambda c: self._trial(evaluator, c, plans[c]),
                    ends,
                )
        except ProblemTooLarge as error:
            self._back_off(point, error)
            return
        self.is_cut |= not plans.keys() <= evaluator.tried or len(evaluator.tried) < space.size > SAMPLE
        tried = [config for config in plans if config in evaluator.tried]
        candidates.admit(tried)
        self.learn(point, tried)

    def learn(self, point: int, configs: Iterable[Candidate]) -> None:
        evaluator = self.evaluators[point]
        self._note_faults(evaluator)
        times = evaluator.times()
        timed = {config: times[config] for config in configs if config in times}
        self._model.learn(point, timed, lambda config: resource_usage(evaluator.builds[config])["occupancy"])

    def give_up(self, point: int, reason: str) -> None:
        if point < self._candidates.reach:
            self._candidates.reach, self.shortfall = point, reason

    def check(self, case: Case, config: Candidate, ends: float) -> ValidationPoint | None:
        """The config against all that compete, at a size that was not tuned."""
        evaluator, plan, (space, plans) = (
            Evaluator(self._context, case),
            make_plan(case, config),
            self._context.plans(case),
        )
        self.checked.append(evaluator)
        evaluator.trial(config, plan)
        search_ends = time.monotonic() + (ends - time.monotonic()) / MIN_CHECKS

        def trial(each: Candidate) -> float | None:
            self._context.progress.advance(case, evaluator.best_us, 0)
            return evaluator.trial(each, plans[each], is_brief=not self._context.options.thorough)

        self._context.search(case, space, plans, [config], trial, search_ends)
        evaluator.sprint(leaders := _leaders(evaluator, [config, *plans]))
        self._note_faults(evaluator)
        times = {each: us for each, us in evaluator.times().items() if each in leaders}
        if config not in times:
            return None
        return ValidationPoint(int(case.problem[self._axis]), times[config], min(times.values()), len(evaluator.tried))

    def _trial(self, evaluator: Evaluator, config: Candidate, plan: Plan) -> float | None:
        is_new = bool(self._context.options.budget) or config not in self._model.config_models
        us = evaluator.trial(config, plan, is_brief=not self._context.options.thorough)
        self._context.progress.advance(evaluator.case, evaluator.best_us, int(is_new))
        return us

    def _note_faults(self, evaluator: Evaluator) -> None:
        for config, result in evaluator.results.items():
            if isinstance(result, Fault):
                size = f"{self._axis}={evaluator.case.problem[self._axis]}"
                self._candidates.strike(config, replace(result, detail=f"at {size}: {result.detail}"))

    def _back_off(self, point: int, error: ProblemTooLarge) -> None:
        below = max((rung for rung in self._size_grid.ladder(4) if rung < point), default=-1)
        self.give_up(below + 1, f"too large for the card: {error}")


def _leaders(evaluator: Evaluator, configs: list[Candidate]) -> list[Candidate]:
    """The first, and the fastest. All work."""
    times = evaluator.times()
    working = [config for config in configs if config in times]
    return list(dict.fromkeys([*working[:1], *sorted(working, key=times.__getitem__)]))[:FINALISTS]
