"""This module tunes several ranges at once: it measures, fits a selector, verifies its configs, and scores it."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernelctl.errors import InputError, KernelctlError
from kernelctl.runtime.select.lookup import at_probe
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted.features import features_hash
from kernelctl.spec.fitted.model import FittedConfig, FittedModel, FittedVariant, HeldOutProblem
from kernelctl.spec.manifest.model import Candidate, Order
from kernelctl.spec.workload import Task
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.base import Evaluator
from kernelctl.tuner.job import OUT_OF_TIME, TuneJob
from kernelctl.tuner.regions import shortlist
from kernelctl.tuner.regions.measurements import Measurements
from kernelctl.tuner.regions.sampling import draw_case
from kernelctl.tuner.regions.shortlist import Prediction
from kernelctl.tuner.regions.training import Network, Rows
from kernelctl.tuner.regions.validation import Validation
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.table_update import TableUpdate
from kernelctl.tuner.verify.legal_cases import can_run

CONFIGS_OF_A_PROBLEM = 28  # unless the budget is a count
PROBLEMS_OF_A_RANGE, MOST_PROBLEMS = 80, 3000  # without a time budget; with one
LEAST_HELD_OUT, USUAL_HELD_OUT, MOST_HELD_OUT = 3, 24, 200
MEASURING_SHARE = 0.6  # of a time budget; the rest is for the last fit, for verifying and for the held-out problems
HELD_OUT_SHARE = 0.15  # at least, even if that makes the run end late
REFITS = (0.15, 0.3, 0.5, 0.75)  # how far the measuring has got when the networks are fitted again
COMPILING_SHARE = 0.5  # of the measuring; a config that has not compiled by then is left out
SECONDS_OF_A_TIME = 0.002  # the least that a measurement takes, beyond recalling it
NETWORKS, STEPS_OF_A_PROBLEM, MOST_STEPS = 3, 10, 3000
PREDICTIONS_OF_A_PROBLEM, MOST_PREDICTIONS = 5, 1200


class RegionJob(TuneJob):
    """A `RegionJob` fits a selector. It keeps to --max-kernels and --batch-invariant apart from any other job."""

    def __init__(self, context: TuneContext, task: Task, table: TableUpdate) -> None:
        super().__init__(context, task, table)
        if context.backend.status != "measured":
            raise InputError(f"{TuneResult(self.case, 'skipped', region=task.region)}: several ranges need a GPU")
        table.check_room_for_selector(task.problem, task.region, self.sms)
        budget = context.budget
        self._is_timed = bool(budget and math.isfinite(budget.ends))
        self._count = int(budget.count) if budget and math.isfinite(budget.count) else CONFIGS_OF_A_PROBLEM
        self._problems = MOST_PROBLEMS if self._is_timed else PROBLEMS_OF_A_RANGE * len(task.region)
        self._measurements = Measurements(context, self.case, task.region)
        self._validation = Validation(context, self._measurements)

    def size(self) -> int:
        return PROBLEMS_OF_A_RANGE * len(self.task.region) * min(self._count, len(self._measurements.plans))

    def start_compiling(self) -> None:
        for plan in self._measurements.plans.values():
            self.context.pool.start(plan)

    def screen(self, problems_left: int) -> None:
        """Do nothing yet, since this job's choices depend on no other's."""

    def finish(self, problems_left: int) -> TuneResult:
        measurements, started = self._measurements, time.monotonic()
        seconds = (self.context.budget.ends - started) / problems_left if self.context.budget else math.inf
        measurements.faults |= self.table.verifier.rejected_configs(self.case)
        self.start_compiling()
        self._measure(started, seconds * MEASURING_SHARE)
        steps = min(STEPS_OF_A_PROBLEM * len(measurements.measured), MOST_STEPS)
        if not (samples := measurements.fit(NETWORKS + 1, steps)):
            return self._result(None)
        count = min(PREDICTIONS_OF_A_PROBLEM * len(samples), MOST_PREDICTIONS)
        cases = [draw_case(self.case, self.task.region, measurements.rng) for _ in range(count)]
        cases += [each.case for each in measurements.measured]
        # A config that proves wrong only now is replaced, by fitting the last network again without it.
        while model := self._fit(samples, shortlist.predict(measurements, cases), steps):
            measurements.faults |= self.table.verifier.verify_selector(self.case, model.entries, self.failures())
            if not any(entry.candidate in measurements.faults for entry in model.entries):
                model = self._validated(model, max(started + seconds, time.monotonic() + seconds * HELD_OUT_SHARE))
                if not any(entry.candidate in measurements.faults for entry in model.entries):
                    break
        return self._result(model)

    def evaluators(self) -> list[Evaluator]:
        return [*self._measurements.evaluators]

    def _measure(self, started: float, seconds: float) -> None:
        """Time configs at problem after problem, and fit the networks that choose them now and then."""
        measurements, refits, is_open = self._measurements, list(REFITS), True
        if not self._is_timed:
            measurements.close_config_list(wait=True)
            is_open = False
        for drawn in range(self._problems):
            progress = max(drawn / self._problems, (time.monotonic() - started) / seconds if seconds > 0 else 1)
            if progress >= 1:
                break
            if is_open and (measurements.is_compiled() or progress > COMPILING_SHARE):
                measurements.close_config_list(wait=False)
                is_open = False
                # What is recalled counts as time spent, which leaves more for the held-out problems.
                started -= measurements.recall(started + seconds) * SECONDS_OF_A_TIME
                continue
            if not is_open and refits and progress >= refits[0]:
                if len(refits) == len(REFITS) and self.table.batch_invariant:
                    self._keep_one_order()
                refits = [each for each in refits if each > progress]
                measurements.fit(NETWORKS, min(STEPS_OF_A_PROBLEM * len(measurements.measured), MOST_STEPS) // 4)
            if not measurements.measure_one(self._count):
                if not is_open:
                    break
                time.sleep(0.1)  # for the first cubins
        if is_open:
            measurements.close_config_list(wait=False)
        if len(refits) == len(REFITS) and self.table.batch_invariant:
            self._keep_one_order()

    def _keep_one_order(self) -> None:
        """Keep the configs of the order of summation that has lost least so far, or of the one that the table has."""
        measurements, configs = self._measurements, self._measurements.configs
        totals: dict[Order | None, float] = defaultdict(float)
        for case, evaluator in measurements.measured:
            times = evaluator.times()
            for order in {config.order for config in configs.configs}:
                own = [us for c, us in times.items() if c.order == order and can_run(at_probe(case), c)]
                totals[order] += math.log(min(own) / min(times.values())) if own else 1
        totals.pop(None, None)
        known = [entry.candidate.order for entry in self.table.entries if entry.candidate.order in totals]
        if measurements.measured and not totals:
            raise KernelctlError(f"--batch-invariant: {self.case}: no config that works has an order of summation")
        order = known[0] if known else min(totals, key=lambda each: (totals[each], str(each)), default=None)
        pairs = zip(configs.configs, configs.occupancies, strict=True)
        measurements.keep({config: occupancy for config, occupancy in pairs if config.order == order})

    def _fit(self, samples: Sequence[Rows], predictions: list[Prediction], steps: int) -> FittedModel | None:
        """Return a selector, whose one network has learnt both the times and what the others predict together."""
        measurements, configs = self._measurements, self._measurements.configs
        if not predictions:
            return None
        entries = self._entries()
        max_configs = self.context.options.max_kernels
        kept = shortlist.choose_configs(measurements, predictions, lambda config: entries[config].cubins, max_configs)
        rows = [shortlist.among(each, kept) for each in (*samples, *samples, *(each.rows for each in predictions))]
        if not kept:
            return None
        network = Network(measurements.networks[0].encoding, 0).fit([r for r in rows if len(r.configs)], 2 * steps)
        groups = ([i for i in kept if configs.configs[i].variant is own[0].variant] for own in configs.by_variant)
        by_variant, limits = [own for own in groups if own], shortlist.limits(predictions, kept)
        layers, output = network.rounded([np.array(own) for own in by_variant])
        variants = tuple(
            FittedVariant(
                tuple(FittedConfig(entries[configs.configs[i]], configs.occupancies[i], *limits[i]) for i in own), layer
            )
            for own, layer in zip(by_variant, layers, strict=True)
        )
        return FittedModel(
            self.task.manifest,
            self.context.gpu,
            self.task.problem,
            self.task.region,
            self.sms,
            variants,
            output,
            features_hash(self.task.manifest, [configs.configs[own[0]].variant for own in by_variant]),
            problems=len(samples),
            measurements=sum(len(each.configs) for each in samples),
            partial=not self.context.space_filter.is_whole,
        )

    def _entries(self) -> dict[Candidate, Entry]:
        """Return an entry for each config that was timed, at a small problem where it was among the best."""
        places: dict[Candidate, tuple[tuple[float, float], Evaluator]] = {}
        for _, evaluator in self._measurements.measured:
            times = evaluator.times()
            for config, us in times.items():
                place = (round(us / min(times.values()), 1), us), evaluator
                places[config] = min(places.get(config, place), place, key=lambda each: each[0])
        entries = {config: self._entry(each, config, 0, None) for config, (_, each) in places.items()}
        return {config: replace(entry, tried=None, noise=None, partial=False) for config, entry in entries.items()}

    def _validated(self, model: FittedModel, ends: float) -> FittedModel:
        distance = self._validation.neighbour_distance(model, self.table.entries)
        held_out: list[HeldOutProblem] = []
        for tried in range(MOST_HELD_OUT if self._is_timed else USUAL_HELD_OUT):
            if tried >= LEAST_HELD_OUT and time.monotonic() >= ends:
                break
            held_out += filter(None, [self._validation.held_out(model)])
        return replace(model, neighbour_distance=distance, held_out=tuple(held_out))

    def _result(self, model: FittedModel | None) -> TuneResult:
        evaluators, faults = self.evaluators(), self._measurements.faults
        result = TuneResult(self.case, "measured", region=self.task.region, selector=model, results=faults)
        result.measured = sum(evaluator.measured for evaluator in evaluators)
        result.notes = {config: found for each in evaluators for config, found in each.notes().items()}
        result.failed_at = {each.config: each.case for each in reversed(self.failures())}
        result.usage = {"tried": len({config for evaluator in evaluators for config in evaluator.tried})}
        if not model:
            is_late = self._is_timed and not faults
            result.status, result.reason = ("skipped", OUT_OF_TIME) if is_late else ("failed", "no config works")
        return result
