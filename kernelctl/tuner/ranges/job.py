"""Tuning a range of sizes: time each config once, then go wherever the forecast leaves the winner in doubt."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig
from kernelctl.spec.size_range import resized
from kernelctl.spec.tables.table import Entry
from kernelctl.spec.workload import Task
from kernelctl.tuner.job import OUT_OF_TIME, ConfigFilter, TuneContext, TuneJob, WeightedProblem
from kernelctl.tuner.ranges.candidates import RangeCandidates
from kernelctl.tuner.ranges.model import WORTH_A_LOOK, Predictions, RangeModel, Segment
from kernelctl.tuner.ranges.sampler import FINALISTS, MAX_CHECKS, MIN_CHECKS, RangeSampler
from kernelctl.tuner.ranges.size_grid import Mask, SizeGrid
from kernelctl.tuner.result import TuneResult, ValidationPoint

RIVALS = 12  # configs that are timed at one visit
LANDMARKS = 4  # configs that have been timed before, beside which new ones are
LATE = "the time ran out"
VISITS_PER_DOUBLING = 16  # at most, to settle doubts
SURVEY_SHARE, DOUBT_SHARE, FINAL_SHARE = 0.6, 0.4, 0.7  # of a time budget: each of what is left by then


class RangeJob(TuneJob):
    def __init__(self, context: TuneContext, task: Task, entries: Sequence[Entry]) -> None:
        super().__init__(context, task)
        assert task.span
        self._span, self._size_grid = task.span, SizeGrid(task.manifest, task.problem, task.span, self.case.gpu)
        self._old = _on_line(task, self.sms, entries)
        incumbents: dict[Candidate, Mask] = {}
        for entry in self._old:
            if entry.span and not entry.estimated:
                incumbents[entry.candidate] = self._size_grid.within(entry.span) | incumbents.get(
                    entry.candidate, False
                )
        self._candidates, self._model = (
            RangeCandidates(self._size_grid, context.options.space_filter),
            RangeModel(self._size_grid, incumbents),
        )
        self._sampler = RangeSampler(context, task.span.axis, self._size_grid, self._candidates, self._model)
        self._decided: set[tuple[int, Candidate]] = set()  # each met its closest rivals at that point
        self._visits_left = math.ceil(VISITS_PER_DOUBLING * math.log2(2 * task.span.last / task.span.first))
        self._is_restrained = False
        self._candidates.admit_all(is_sample=bool(context.options.budget))

    def size(self) -> int:
        budget, space_filter, size_grid = (
            self.context.options.budget,
            self.context.options.space_filter,
            self._size_grid,
        )
        if not budget:
            return len(self._candidates.tops(()))
        return sum(
            int(min(budget.count, space_filter.space(size_grid.cases[point]).size))
            for point in self._candidates.rungs()
        )

    def start_compiling(self) -> None:
        started = set()
        for config, top in self._candidates.tops(()).items():
            variant = config.variant
            compiled = (variant, *(config.config[name] for name, p in variant.params.items() if p.scope != "runtime"))
            if compiled not in started and (plans := self._candidates.plans(top, [config])):
                self.context.pool.start(plans[config])
                started.add(compiled)

    def survey(self, problems_left: int) -> None:
        """Without a budget, large sizes come first. They take longest, and are settled while the rest compiles."""
        if budget := self.context.options.budget:
            ends, rungs = self._share_ends(SURVEY_SHARE, problems_left), self._candidates.rungs()
            for index, point in enumerate(rungs):
                if budget.is_spent:
                    self._sampler.give_up(max(self._sampler.evaluators, default=-1) + 1, LATE)
                if point < self._candidates.reach:
                    self._sampler.search(point, time.monotonic() + (ends - time.monotonic()) / (len(rungs) - index))
            return
        while tops := self._candidates.tops(self._model.config_models):
            if self._model.config_models:
                self._settle(start=max(tops.values()) + 1)
            point, configs = self._candidates.debut(tops)
            self._sampler.visit(point, [*self._rivals(self._predictions(), point)[:LANDMARKS], *configs])

    def tried(self) -> list[Candidate]:
        return self._predictions().configs

    def losses(self, groups: Sequence[Sequence[Candidate]]) -> list[float]:
        """If there is a choice, the groups' favourites first meet at each doubling."""
        candidates, budget = self._candidates, self.context.options.budget
        for point in self._size_grid.ladder(1) if sum(map(bool, groups)) > 1 else ():
            if point < candidates.reach and not (budget and budget.is_spent):
                parts = ({c: candidates.allowed[c] for c in group if c in candidates.allowed} for group in groups)
                per_group = (self._model.predictions(part, slice(point, point + 1)) for part in parts)
                self._sampler.visit(point, [config for each in per_group for config in each.rivals(point)[:FINALISTS]])
        predictions = self._predictions()
        return [predictions.loss_with(group) for group in groups]

    def hold(self, admits: ConfigFilter) -> None:
        self._is_restrained = True
        self._candidates.hold(admits)
        for evaluator in self._sampler.evaluators.values():
            evaluator.hold(admits)

    def samples(self) -> list[WeightedProblem]:
        """Each piece where it was decided, and the range's two ends."""
        segments = self._settle()
        shares = {
            self._evidence(segment): self._model.weights[segment.first : segment.last + 1].sum() for segment in segments
        }
        samples = []
        for segment in segments:
            ends = {segment.first, segment.last} & {0, self._candidates.reach - 1}
            for point in sorted({self._evidence(segment), *ends}):
                self._sampler.visit(point, [segment.config])
                race, share = self._sampler.evaluator(point).race, shares.get(point, self._model.weights[point])
                if race and segment.config in race.ranking():
                    weight = self.task.weight * share / sum(shares.values())
                    samples.append(WeightedProblem(race, segment.config, weight))
        return samples

    def keep(self, kept: Sequence[Candidate], chosen: Sequence[tuple[Candidate, float]]) -> None:
        self._is_restrained = True
        self._candidates.keep(kept)
        for point, evaluator in list(self._sampler.evaluators.items()):
            self._sampler.learn(point, [config for config in kept if config in evaluator.tried])
        while tops := self._candidates.tops(self._model.config_models):
            point, configs = self._candidates.debut(tops)
            self._sampler.visit(point, [*self._rivals(self._predictions(), point), *configs])

    def finish(self, problems_left: int) -> TuneResult:
        doubts_end = self._share_ends(DOUBT_SHARE, problems_left)
        finals_end, ends = (self._share_ends(share, problems_left) for share in (FINAL_SHARE, 1))
        while True:
            segments = self._settle(doubts_end, finals_end)
            checks = list(self._check(segments, ends)) if self.context.gear else []
            if not any(segment.config in self._candidates.faults for segment in segments):
                return self._outcome(segments, checks)

    def _predictions(self, start: int = 0) -> Predictions:
        return self._model.predictions(self._candidates.allowed, slice(start, self._candidates.reach))

    def _share_ends(self, share: float, problems_left: int) -> float:
        budget, now = self.context.options.budget, time.monotonic()
        return now + share * (budget.ends - now) / problems_left if budget else math.inf

    def _settle(self, doubts_end: float = math.inf, finals_end: float = math.inf, start: int = 0) -> list[Segment]:
        """Pieces, from the point `start` on, whose configs have each been verified and timed within them."""
        while self._visits_left and time.monotonic() < doubts_end:
            predictions = self._predictions(start)
            point = int(predictions.doubts.argmax())
            if predictions.doubts[point] < WORTH_A_LOOK:
                break
            self._visits_left -= 1
            self._sampler.visit(point, self._rivals(predictions, point))
        while True:
            predictions = self._predictions(start)
            segments = predictions.segments()
            open_segments = [
                segment for segment in segments if (self._evidence(segment), segment.config) not in self._decided
            ]
            if not open_segments or time.monotonic() > finals_end:
                return [segment for segment in segments if self._evidence(segment) >= 0]
            for first, last, config in open_segments:
                point = first + int(predictions.doubts[first : last + 1].argmax())
                if time.monotonic() <= finals_end and point < self._candidates.reach:
                    self._sampler.visit(point, [config, *self._rivals(predictions, point)], is_final=True)
                    self._decided.add((point, config))

    def _rivals(self, predictions: Predictions, point: int) -> list[Candidate]:
        budget = self.context.options.budget
        return predictions.rivals(point)[: int(max(2, min(RIVALS, budget.count if budget else RIVALS)))]

    def _evidence(self, segment: Segment) -> int:
        """The point of the piece where its config was timed best, or -1."""
        timed = [
            point
            for point in self._model.config_models[segment.config].misses
            if segment.first <= point <= segment.last
        ]
        return max(timed, key=lambda point: ((point, segment.config) in self._decided, point), default=-1)

    def _check(self, segments: list[Segment], ends: float) -> Iterator[ValidationPoint]:
        """The table's config against all that compete, at random sizes that played no part."""
        spans = {self._size_grid.covered(segment.first, segment.last): segment.config for segment in segments}
        count = min(max(round(math.log2(self._span.last / self._span.first) / 3), MIN_CHECKS), MAX_CHECKS)
        # Under a restraint the checks also price it, and that price varies much more with the size.
        for case in self._size_grid.untuned(self._sampler.evaluators, MAX_CHECKS if self._is_restrained else count):
            size = int(case.problem[self._span.axis])
            config = next((spans[span] for span in spans if span.first <= size <= span.last), None)
            with suppress(IllegalConfig, ProblemTooLarge), self.context.attending(case):
                if config and time.monotonic() < ends and (check := self._sampler.check(case, config, ends)):
                    yield check

    def _outcome(self, segments: list[Segment], checks: list[ValidationPoint]) -> TuneResult:
        evaluators = [*self._sampler.evaluators.values(), *self._sampler.checked]
        notes = {config: found for evaluator in evaluators for config, found in evaluator.notes().items()}
        outcome = TuneResult(self.case, "measured" if self.context.gear else "estimated", span=self._span, notes=notes)
        outcome.results, outcome.measured = self._candidates.faults, sum(evaluator.measured for evaluator in evaluators)
        outcome.segments, outcome.checks = [self._segment_entry(segment) for segment in segments], checks
        sizes = [
            int(self._size_grid.sizes[point])
            for point, evaluator in sorted(self._sampler.evaluators.items())
            if evaluator.tried
        ]
        outcome.usage = {
            "tried": len({config for evaluator in evaluators for config in evaluator.tried}),
            "sizes": sizes,
        }
        if self._is_restrained and checks:
            outcome.weight, outcome.slowdown = self.task.weight, outcome.loss
        gaps = [self._span]
        for span in (entry.span for entry in outcome.segments if entry.span):
            gaps = [part for gap in gaps for part in gap.without(span)]
        is_late = bool(self.context.options.budget and math.isfinite(self.context.options.budget.ends))
        why = self._sampler.shortfall or (LATE if is_late and not self._candidates.faults else "no config works")
        if not segments and why == "no config works":
            outcome.status, outcome.reason = "failed", why
        elif not segments:
            outcome.status, outcome.reason = "skipped", OUT_OF_TIME if why == LATE else why
        elif gaps:
            listed = ", ".join(map(str, gaps[:3])) + (" and more" if len(gaps) > 3 else "")
            outcome.reason = f"no entry for {self._span.axis}={listed}: {why}"
        elif not all(old.yields_to(outcome.segments[0]) for old in self._old):
            outcome.reason = "the table keeps the ranges that come from a fuller tune"
        return outcome

    def _segment_entry(self, segment: Segment) -> Entry:
        point = self._evidence(segment)
        evaluator = self._sampler.evaluators[point]
        tried = sum(bool(mask[point]) for c, mask in self._candidates.allowed.items() if c in self._model.config_models)
        default = self._candidates.default_at(point)
        entry = self._entry(
            evaluator.case, segment.config, evaluator.builds[segment.config], tried, evaluator.results, default
        )
        return replace(
            entry,
            span=self._size_grid.covered(segment.first, segment.last),
            partial=entry.partial or self._sampler.is_cut,
        )


def _on_line(task: Task, sms: int | None, entries: Iterable[Entry]) -> list[Entry]:
    """The ranges that overlap the task's."""
    assert task.span
    axis = task.span.axis
    line = (*resized(task.manifest, task.problem, axis, 1).values(), sms or 0)
    ranges = [e for e in entries if e.span and e.span.axis == axis and e.span.without(task.span) != [e.span]]
    return [entry for entry in ranges if entry.line(task.manifest, axis) == line]
