"""This module tunes a range: it times each config once, and then wherever the model leaves the winner in doubt."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig
from kernelctl.spec.workload import Task
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.base import ConfigFilter, Evaluator
from kernelctl.tuner.job import OUT_OF_TIME, TuneJob, WeightedProblem
from kernelctl.tuner.ranges.candidates import RangeCandidates
from kernelctl.tuner.ranges.model import WORTH_MEASURING, Predictions, RangeModel, Segment
from kernelctl.tuner.ranges.sampler import FINALISTS, MAX_CHECKS, MIN_CHECKS, RangeSampler
from kernelctl.tuner.ranges.size_grid import Mask, SizeGrid
from kernelctl.tuner.result import TuneResult, ValidationPoint
from kernelctl.tuner.table_update import TableUpdate

RIVALS = 12  # configs that are timed at one point
COMPANIONS = 4  # configs that have been timed before, beside which new ones are timed
LATE = "the time ran out"
VISITS_PER_DOUBLING = 16  # at most, to settle doubts
SCREEN_SHARE, DOUBT_SHARE, FINAL_SHARE = 0.6, 0.4, 0.7  # of a time budget: each of what is left by then


class RangeJob(TuneJob):
    """A `RangeJob` cuts a range into segments, each with the config that is best over it."""

    def __init__(self, context: TuneContext, task: Task, table: TableUpdate) -> None:
        super().__init__(context, task, table)
        assert task.size_range
        self._range = task.size_range
        self._grid = SizeGrid(task.manifest, task.problem, self._range, self.case.gpu)
        self._old = table.ranges_overlapping(task.problem, self._range, self.sms)
        incumbents: dict[Candidate, Mask] = {}
        for old in self._old:
            if old.size_range and not old.estimated:
                incumbents[old.candidate] = self._grid.within(old.size_range) | incumbents.get(old.candidate, False)
        self._candidates = RangeCandidates(self._grid, context.space_filter)
        self._model = RangeModel(self._grid, incumbents)
        self._sampler = RangeSampler(context, self._grid, self._candidates, self._model)
        self._decided: set[tuple[int, Candidate]] = set()  # each config met its closest rivals at that point
        self._visits_left = math.ceil(VISITS_PER_DOUBLING * math.log2(2 * self._range.last / self._range.first))
        self._is_restricted = False
        self._candidates.admit_all(is_sample=bool(context.budget))

    def size(self) -> int:
        if not (budget := self.context.budget):
            return len(self._candidates.last_points(()))
        spaces = (self.context.space_filter.space(self._grid.cases[p]) for p in self._candidates.search_points())
        return sum(int(min(budget.count, space.size)) for space in spaces)

    def start_compiling(self) -> None:
        started = set()
        for config, point in self._candidates.last_points(()).items():
            variant = config.variant
            compiled = (variant, *(config.config[name] for name, p in variant.params.items() if p.scope != "runtime"))
            if compiled not in started and (plans := self._candidates.plans(point, [config])):
                self.context.pool.start(plans[config])
                started.add(compiled)

    def screen(self, problems_left: int) -> None:
        """Time each config once. With no budget, large sizes come first, and are settled while the rest compiles."""
        self._sampler.known_faults = self.table.verifier.known_faults(self.case, self._range.axis)
        if budget := self.context.budget:
            ends, points = self._share_ends(SCREEN_SHARE, problems_left), self._candidates.search_points()
            for index, point in enumerate(points):
                if budget.is_spent:
                    self._sampler.give_up(max(self._sampler.evaluators, default=-1) + 1, LATE)
                if point < self._candidates.end:
                    self._sampler.search(point, time.monotonic() + (ends - time.monotonic()) / (len(points) - index))
            return
        while untimed := self._candidates.last_points(self._model.config_models):
            if self._model.config_models:
                self._settle(start=max(untimed.values()) + 1)
            point, configs = self._candidates.next_to_time(untimed)
            self._sampler.visit(point, [*self._rivals(self._predictions(), point)[:COMPANIONS], *configs])

    def working_configs(self) -> list[Candidate]:
        return self._predictions().configs

    def losses(self, groups: Sequence[Sequence[Candidate]]) -> list[float]:
        """Return each group's loss. If there is a choice, the groups' favourites are first timed at each doubling."""
        candidates, budget = self._candidates, self.context.budget
        for point in self._grid.log_spaced(1) if sum(map(bool, groups)) > 1 else ():
            if point < candidates.end and not (budget and budget.is_spent):
                parts = ({c: candidates.allowed[c] for c in group if c in candidates.allowed} for group in groups)
                per_group = (self._model.predictions(part, slice(point, point + 1)) for part in parts)
                self._sampler.visit(point, [config for each in per_group for config in each.rivals(point)[:FINALISTS]])
        predictions = self._predictions()
        return [predictions.loss_with(group) for group in groups]

    def restrict(self, admits: ConfigFilter) -> None:
        self._is_restricted = True
        self._candidates.restrict(admits)
        for evaluator in self._sampler.evaluators.values():
            evaluator.restrict(admits)

    def weighted_problems(self) -> list[WeightedProblem]:
        """Return each segment at the point where it was decided, and the range's two ends."""
        segments, weights = self._settle(), self._model.weights
        shares = {self._evidence(each): weights[each.first : each.last + 1].sum() for each in segments}
        problems = []
        for segment in segments:
            ends = {segment.first, segment.last} & {0, self._candidates.end - 1}
            for point in sorted({self._evidence(segment), *ends}):
                self._sampler.visit(point, [segment.config])
                evaluator, share = self._sampler.evaluator(point), shares.get(point, weights[point])
                if segment.config in evaluator.times():
                    weight = self.task.weight * share / sum(shares.values())
                    problems.append(WeightedProblem(evaluator, segment.config, weight))
        return problems

    def keep(self, kept: Sequence[Candidate], chosen: Sequence[tuple[Candidate, float]]) -> None:
        self._is_restricted = True
        self._candidates.keep(kept)
        for point, evaluator in list(self._sampler.evaluators.items()):
            self._sampler.learn(point, [config for config in kept if config in evaluator.tried])
        while untimed := self._candidates.last_points(self._model.config_models):
            point, configs = self._candidates.next_to_time(untimed)
            self._sampler.visit(point, [*self._rivals(self._predictions(), point), *configs])

    def finish(self, problems_left: int) -> TuneResult:
        doubts_end = self._share_ends(DOUBT_SHARE, problems_left)
        finals_end, ends = (self._share_ends(share, problems_left) for share in (FINAL_SHARE, 1))
        while True:
            segments = self._settle(doubts_end, finals_end)
            for config, fault in self.table.verifier.verify_range([*map(self._segment_entry, segments)]).items():
                self._candidates.strike(config, fault)
            if not any(segment.config in self._candidates.faults for segment in segments):
                checks = list(self._validate(segments, ends)) if self.context.backend.status == "measured" else []
                if not any(segment.config in self._candidates.faults for segment in segments):
                    return self._result(segments, checks)

    def evaluators(self) -> list[Evaluator]:
        return [*self._sampler.evaluators.values(), *self._sampler.validators]

    def _predictions(self, start: int = 0) -> Predictions:
        return self._model.predictions(self._candidates.allowed, slice(start, self._candidates.end))

    def _share_ends(self, share: float, problems_left: int) -> float:
        """Return when a share of this job's part of the time that is left will have passed."""
        budget, now = self.context.budget, time.monotonic()
        return now + share * (budget.ends - now) / problems_left if budget else math.inf

    def _settle(self, doubts_end: float = math.inf, finals_end: float = math.inf, start: int = 0) -> list[Segment]:
        """Return the segments from the point `start` on, once each one's config has been verified and timed in it."""
        while self._visits_left and time.monotonic() < doubts_end:
            predictions = self._predictions(start)
            point = int(predictions.doubts.argmax())
            if predictions.doubts[point] < WORTH_MEASURING:
                break
            self._visits_left -= 1
            self._sampler.visit(point, self._rivals(predictions, point))
        while True:
            predictions = self._predictions(start)
            segments = predictions.segments()
            undecided = [each for each in segments if (self._evidence(each), each.config) not in self._decided]
            if not undecided or time.monotonic() > finals_end:
                return [segment for segment in segments if self._evidence(segment) >= 0]
            for first, last, config in undecided:
                point = first + int(predictions.doubts[first : last + 1].argmax())
                if time.monotonic() <= finals_end and point < self._candidates.end:
                    self._sampler.visit(point, [config, *self._rivals(predictions, point)], is_final=True)
                    self._decided.add((point, config))

    def _rivals(self, predictions: Predictions, point: int) -> list[Candidate]:
        budget = self.context.budget
        return predictions.rivals(point)[: int(max(2, min(RIVALS, budget.count if budget else RIVALS)))]

    def _evidence(self, segment: Segment) -> int:
        """Return the point of the segment where its config was timed most carefully, or -1 if there is none."""
        timed = (p for p in self._model.config_models[segment.config].residuals if segment.first <= p <= segment.last)
        return max(timed, key=lambda point: ((point, segment.config) in self._decided, point), default=-1)

    def _validate(self, segments: list[Segment], ends: float) -> Iterator[ValidationPoint]:
        """Time the segments' configs against all that compete, at random sizes that played no part."""
        ranges = {self._grid.covered(segment.first, segment.last): segment.config for segment in segments}
        count = min(max(round(math.log2(self._range.last / self._range.first) / 3), MIN_CHECKS), MAX_CHECKS)
        # Under a restriction the checks also give its cost, which varies much more with the size.
        for case in self._grid.untuned(self._sampler.evaluators, MAX_CHECKS if self._is_restricted else count):
            size = int(case.problem[self._range.axis])
            config = next((ranges[each] for each in ranges if each.first <= size <= each.last), None)
            with suppress(IllegalConfig, ProblemTooLarge), self.context.backend.reserving(case):
                if config and time.monotonic() < ends and (check := self._sampler.validate(case, config, ends)):
                    yield check

    def _result(self, segments: list[Segment], checks: list[ValidationPoint]) -> TuneResult:
        evaluators = self.evaluators()
        result = TuneResult(self.case, self.context.backend.status, size_range=self._range, checks=checks)
        result.notes = {config: found for evaluator in evaluators for config, found in evaluator.notes().items()}
        result.results, result.measured = self._candidates.faults, sum(evaluator.measured for evaluator in evaluators)
        result.failed_at = {failure.config: failure.case for failure in self.failures()}
        result.segments = [self._segment_entry(segment) for segment in segments]
        sizes = [int(self._grid.sizes[point]) for point, each in sorted(self._sampler.evaluators.items()) if each.tried]
        result.usage = {"tried": len({config for each in evaluators for config in each.tried}), "sizes": sizes}
        if self._is_restricted and checks:
            result.weight, result.slowdown = self.task.weight, result.loss
        gaps = [self._range]
        for covered in (entry.size_range for entry in result.segments if entry.size_range):
            gaps = [part for gap in gaps for part in gap.without(covered)]
        is_late = bool(self.context.budget and math.isfinite(self.context.budget.ends))
        why = self._sampler.shortfall or (LATE if is_late and not self._candidates.faults else "no config works")
        if not segments and why == "no config works":
            result.status, result.reason = "failed", why
        elif not segments:
            result.status, result.reason = "skipped", OUT_OF_TIME if why == LATE else why
        elif gaps:
            listed = ", ".join(map(str, gaps[:3])) + (" and more" if len(gaps) > 3 else "")
            result.reason = f"no entry for {self._range.axis}={listed}: {why}"
        elif not all(old.yields_to(result.segments[0]) for old in self._old):
            result.reason = "the table keeps the ranges that come from a fuller tune"
        return result

    def _segment_entry(self, segment: Segment) -> Entry:
        point = self._evidence(segment)
        tried = sum(bool(mask[point]) for c, mask in self._candidates.allowed.items() if c in self._model.config_models)
        entry = self._entry(self._sampler.evaluators[point], segment.config, tried, self._candidates.default_at(point))
        covered = self._grid.covered(segment.first, segment.last)
        return replace(entry, size_range=covered, partial=entry.partial or self._sampler.is_cut_short)
