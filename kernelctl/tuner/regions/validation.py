"""This module measures what a fitted selector loses, on problems that played no part in the fit."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from kernelctl.errors import InputError
from kernelctl.runtime.select.entry_group import RANGE_SLACK, distance
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted.model import FittedModel, HeldOutProblem
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.base import SHORT_COMPARISON
from kernelctl.tuner.regions.measurements import Measurements
from kernelctl.tuner.verify.legal_cases import can_run, with_size

MAX_TRIED = 600  # configs at a held-out problem; a larger space is sampled
RIVALS = 3  # the fastest configs, which are timed again in turn with the selector's
NEIGHBOUR_TRIALS, LEAST_NEIGHBOUR_TRIALS = 10, 4
NEIGHBOUR_MARGIN = 0.015  # by which neighbours must be faster on average, to be used before the selector


class Validation:
    """A `Validation` times a selector's choices against other configs. Nothing that it measures is fitted on."""

    def __init__(self, context: TuneContext, measurements: Measurements) -> None:
        self._context, self._measurements = context, measurements

    def held_out(self, model: FittedModel) -> HeldOutProblem | None:
        """Time every config at one new problem, as tuning it would. Return None if that gives no result."""
        if not (drawn := self._measurements.draw(is_uniform=True)) or not (choice := _choice(model, drawn[0])):
            return None
        case, space_filter = drawn[0], self._context.space_filter
        space = Space(case, space_filter.fast, space_filter.variants_of(case))
        # Under a time budget, there is no waiting for a config that has yet to compile.
        is_timed = self._context.budget and math.isfinite(self._context.budget.ends)
        configs = [c for c, plan in space.draw(MAX_TRIED) if not is_timed or self._measurements.is_ready(plan)]
        times = self._compare(case, [choice], configs)
        if choice not in times:
            return None
        sizes = {each.axis: int(case.problem[each.axis]) for each in model.region}
        return HeldOutProblem(
            sizes, round(times[choice], 3), round(min(times.values()), 3), len(self._measurements.evaluators[-1].tried)
        )

    def neighbour_distance(self, model: FittedModel, entries: Sequence[Entry]) -> float:
        """Return the distance within which the table's entries beat the selector beside their own problems, or 0."""
        trials = sorted(self._neighbour_trials(model, entries))
        totals = list(accumulate(gain - NEIGHBOUR_MARGIN for _, gain in trials))
        counts = range(LEAST_NEIGHBOUR_TRIALS, len(trials) + 1)
        best = max(counts, key=lambda count: totals[count - 1], default=0)
        return round(trials[best - 1][0], 3) if best and totals[best - 1] > 0 else 0

    def _neighbour_trials(self, model: FittedModel, entries: Sequence[Entry]) -> Iterator[tuple[float, float]]:
        """Yield, for problems near random entries, the distance and the log of the entry's speed-up."""
        rng, faults = random.Random(0), self._measurements.faults
        inside = [e for e in entries if model.covers(e.problem, (), e.sms) and e.us and e.us < 1000]
        for entry in rng.choices(inside, k=NEIGHBOUR_TRIALS) if inside else ():
            axes = [each.axis for each in model.region if not entry.size_range or each.axis != entry.size_range.axis]
            axis, own = rng.choice(axes), entry.case(model.manifest)
            old = int(entry.problem[axis])
            step = min(old & -old, max(1 << old.bit_length() >> 5, 1))
            size = round(old * RANGE_SLACK ** rng.uniform(-1, 0.5) / step) * step
            with suppress(InputError):
                case = with_size(own, axis, size if size not in (0, old) else old + step)
                if (
                    (choice := _choice(model, case))
                    and can_run(case, entry.candidate)
                    and entry.candidate not in faults
                ):
                    times = self._compare(case, [choice, entry.candidate], [])
                    if choice in times and entry.candidate in times:
                        yield (
                            float(distance([case.problem[axis]], [old])),
                            math.log(times[choice] / times[entry.candidate]),
                        )

    def _compare(self, case: Case, first: list[Candidate], others: list[Candidate]) -> dict[Candidate, float]:
        """Screen all the configs, and return the times of the first ones and the fastest, taken in turn."""
        if not (evaluator := self._measurements.time(case, dict.fromkeys([*first, *others]))):
            return {}
        ranking = evaluator.ranking()
        with self._context.backend.reserving(case):
            times = evaluator.compare(
                [*dict.fromkeys(c for c in (*first, *ranking[:RIVALS]) if c in ranking)], SHORT_COMPARISON
            )
        self._measurements.note_faults(evaluator)
        return times


def _choice(model: FittedModel, case: Case) -> Candidate | None:
    ranked = (entry.candidate for entry, _ in model.rank(case.scope, case.manifest.lookup_sizes))
    return next((config for config in ranked if can_run(case, config)), None)
