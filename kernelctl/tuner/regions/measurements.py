"""This module chooses which problems of a region to measure, and which configs at each, and keeps their times."""

import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kernelctl.compiler.occupancy import occupancy
from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRegion
from kernelctl.spec.space import Space
from kernelctl.tuner.candidates import compiled
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.base import Evaluator
from kernelctl.tuner.regions.config_list import ConfigList
from kernelctl.tuner.regions.recall import journaled_problems
from kernelctl.tuner.regions.sampling import draw_case
from kernelctl.tuner.regions.training import Encoding, Network, Rows
from kernelctl.tuner.verify.rejection_log import is_wrong
from kernelctl.tuner.verify.verifier import Failure

PROBES, CONFIGS_OF_A_PROBE, MAX_CONFIGS = 150, 400, 5000  # the region's configs are those of some random problems
LONGEST_US = 3000  # a problem that takes longer is measured only if the region has no others
LAUNCHES_OF_A_CONFIG = 12  # about how many a brief timing takes
CHEAP_SECONDS, LONGEST_SECONDS = 0.35, 4.0  # to measure a problem; one above the first is drawn less often
DRAWS = 60  # for a problem that is quick enough
CHOICE_OF = 3  # problems, of which the one with the least sure winner is measured
DOUBT, NOVELTY = 1.5, 0.25  # how much a config is favoured for the networks' disagreement, and for being untried
RANDOM_SHARE = 0.12  # of a problem's configs; they correct what all the networks get wrong


class Measured(NamedTuple):
    """A `Measured` is a problem, with the evaluator that timed configs there."""

    case: Case
    evaluator: Evaluator


class Measurements:
    """`Measurements` gathers a region's times. Once it has networks, it measures where they are least sure."""

    def __init__(self, context: TuneContext, last: Case, region: SizeRegion) -> None:
        """Find the configs that compete somewhere in the region, and raise InputError if there are none."""
        self._context, self._last, self._region = context, last, region
        self.rng = random.Random(0)
        self.plans = self._find_configs()  # one for each config, to compile it by
        self.configs = ConfigList(last, dict.fromkeys(self.plans, 1))
        self.measured: list[Measured] = []
        self.evaluators: list[Evaluator] = []  # of every problem, measured to fit on or not
        self.counts: Counter[Candidate] = Counter()
        self.faults: dict[Candidate, Fault] = {}  # a config that is wrong anywhere is used nowhere
        self.networks: list[Network] = []
        self._seen: set[tuple[int | str, ...]] = set()
        self._seconds_per_byte: list[tuple[int, float]] = []  # of making the inputs and reference, by their size
        self._waiting = set(self.plans)  # the configs that are still compiling

    def is_compiled(self) -> bool:
        """Return whether every config has been compiled."""
        self._waiting = {config for config in self._waiting if not self.is_ready(self.plans[config])}
        return not self._waiting

    def is_ready(self, plan: Plan) -> bool:
        return all(self._context.pool.submit(step.unit).done() for step in plan.steps)

    def close_config_list(self, wait: bool) -> None:
        """Keep the configs that have compiled and work, with their real occupancy. Drop any that are not ready."""
        occupancies = {}
        for config, plan in self.plans.items():
            if wait or config not in self._waiting:
                if isinstance(built := compiled(self._context.pool, self._last, plan), Fault):
                    self.faults.setdefault(config, built)
                elif config not in self.faults:
                    occupancies[config] = occupancy(built.plan.steps[0], built.cubins[0].resources)
        self._waiting = set()
        self.keep(occupancies or dict.fromkeys(self.plans, 1))
        self._waiting = set() if occupancies else set(self.plans)

    def keep(self, occupancies: Mapping[Candidate, int]) -> None:
        """Let only these configs compete from now on."""
        self.configs, self.networks = ConfigList(self._last, occupancies), []

    def recall(self, ends: float) -> int:
        """Take in the journal's times for the region until the clock reads `ends`, and return how many there were."""
        backend, count = self._context.backend, 0
        rows = backend.journaled(self._last.manifest.name)
        for case, configs in journaled_problems(rows, self._last, self._region, self.configs.configs):
            if time.monotonic() >= ends:
                break
            if tuple(case.problem.values()) not in self._seen:
                evaluator = backend.evaluator(case, self.faults)
                for config in (each for each in configs if each not in self._waiting):
                    with suppress(IllegalConfig):
                        evaluator.recall(config, make_plan(case, config))
                self.note_faults(evaluator)
                if len(times := evaluator.times()) > 1:
                    self._seen.add(tuple(case.problem.values()))
                    self.evaluators.append(evaluator)
                    self.measured.append(Measured(case, evaluator))
                    self.counts.update(times.keys())
                    count += len(times)
        return count

    def draw(self, is_uniform: bool = False) -> tuple[Case, Rows] | None:
        """Return a new problem and the configs that suit it, or None if the region has no more.

        One that takes long to measure is passed over more often, unless `is_uniform` is set.
        """
        slow = []
        for _ in range(DRAWS):
            case = draw_case(self._last, self._region, self.rng)
            if tuple(case.problem.values()) not in self._seen and len((rows := self.working(case)).configs):
                us = 2 ** rows.features[:, 0].min()
                seconds = self._seconds_to_load(case) + us * 1e-6 * LAUNCHES_OF_A_CONFIG * min(len(rows.configs), 32)
                is_lucky = is_uniform or self.rng.random() * seconds < CHEAP_SECONDS
                if us <= LONGEST_US and seconds <= LONGEST_SECONDS and is_lucky:
                    return case, rows
                slow.append((seconds, case, rows))
        return min(slow, key=lambda each: each[0])[1:] if slow else None

    def working(self, case: Case) -> Rows:
        """Return the configs that suit a case, are compiled, and have not failed."""
        rows = self.configs.suiting(case)
        configs = (self.configs.configs[index] for index in rows.configs.tolist())
        usable = np.array([c not in self.faults and c not in self._waiting for c in configs], bool)
        return Rows(rows.configs[usable], rows.features[usable], rows.log_times)

    def measure_one(self, count: int) -> bool:
        """Time up to `count` configs at one more problem. Return False if there is no problem left to draw."""
        drawn = [each for _ in range(CHOICE_OF if self.networks else 1) if (each := self.draw())]
        if not drawn:
            return False
        case, rows = max(drawn, key=lambda each: self._doubt(each[1]))
        configs = [self.configs.configs[index] for index in rows.configs.tolist()]
        guesses = np.array([network.predict(rows) for network in self.networks] or [rows.features[:, 0]])
        novelty = NOVELTY * (1 if self.networks else 3) / np.sqrt([1 + self.counts[config] for config in configs])
        order = np.argsort(guesses.mean(axis=0) - DOUBT * guesses.std(axis=0) - novelty).tolist()
        chosen = order[: count - int(count * RANDOM_SHARE)]
        chosen += self.rng.sample(order[len(chosen) :], min(count, len(order)) - len(chosen))
        if (evaluator := self.time(case, [configs[index] for index in chosen])) and evaluator.times():
            self.measured.append(Measured(case, evaluator))
            self.counts.update(evaluator.times().keys())
        return True

    def time(self, case: Case, configs: Iterable[Candidate]) -> Evaluator | None:
        """Verify and time those of the configs that are legal. Return None if the case is too large for the card.

        Each gets only a brief look, since a network gains more from further problems than from surer times.
        """
        context, plans = self._context, {}
        for config in configs:
            with suppress(IllegalConfig):
                plans[config] = make_plan(case, config)
        self._seen.add(tuple(case.problem.values()))
        evaluator, order = context.backend.evaluator(case, self.faults), list(plans)
        self.evaluators.append(evaluator)

        def trial(config: Candidate) -> None:
            evaluator.screen(config, plans[config], is_brief=True)
            context.progress.advance(case, evaluator.best_us)

        try:
            with context.backend.reserving(case):
                started = time.monotonic()
                list(map(trial, order[:1]))
                if evaluator.measured:
                    self._seconds_per_byte.append((_bytes(case), (time.monotonic() - started) / _bytes(case)))
                list(context.backend.each_config(trial, order[1:]))
        except ProblemTooLarge:
            return None
        self.note_faults(evaluator)
        return evaluator

    def note_faults(self, evaluator: Evaluator) -> None:
        for config, fault in evaluator.faults().items():
            if is_wrong(Failure(evaluator.case, config, fault)):
                self.faults.setdefault(config, Fault(fault.cause, f"at {evaluator.case}: {fault.detail}"))

    def samples(self) -> list[Rows]:
        """Return the times so far of the configs that still compete, by problem."""
        times = ({c: us for c, us in each.evaluator.times().items() if c not in self.faults} for each in self.measured)
        rows = (self.configs.timed(each.case, own) for each, own in zip(self.measured, times, strict=True))
        return [each for each in rows if len(each.configs)]

    def fit(self, count: int, steps: int) -> Sequence[Rows]:
        """Fit several networks from different starts, and return the samples that they were fitted on."""
        if samples := self.samples():
            encoding = Encoding.of(self.configs.configs, self.configs.occupancies, samples)
            self.networks = [Network(encoding, seed).fit(samples, steps) for seed in range(count)]
        return samples

    def _doubt(self, rows: Rows) -> float:
        """Return how much the networks expect their joint favourite to lose to their own, in log2 of time."""
        guesses = np.array([network.predict(rows) for network in self.networks] or [np.zeros(1)])
        return float((guesses[:, guesses.mean(axis=0).argmin()] - guesses.min(axis=1)).mean())

    def _seconds_to_load(self, case: Case) -> float:
        """Return about how long a case's inputs and reference will take. Only a time budget takes that into account."""
        if not self._seconds_per_byte or not (self._context.budget and math.isfinite(self._context.budget.ends)):
            return 0
        largest = sorted(self._seconds_per_byte)[-5:]
        return statistics.median(rate for _, rate in largest) * _bytes(case) if _bytes(case) > 32 << 20 else 0

    def _find_configs(self) -> dict[Candidate, Plan]:
        space_filter = self._context.space_filter
        plans: dict[Candidate, Plan] = {}
        for _ in range(PROBES):
            case = draw_case(self._last, self._region, self.rng)
            space = Space(case, space_filter.fast, space_filter.variants_of(case))
            new = (config for config in space.configs(CONFIGS_OF_A_PROBE) if config not in plans)
            plans |= space.among(new) if len(plans) < MAX_CONFIGS else ()
        if not plans:
            space_filter.space(case)  # raises an error that says why
            raise InputError(f"{self._last}: no config suits the sizes in these ranges")
        return plans


def _bytes(case: Case) -> int:
    return max(case.nbytes, 1)
