"""This module sums up the journal: the configs tried, how each tunable affects time, and why configs failed."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.spec.manifest.model import Problem
from kernelctl.tuner.journal_file import read_kernel_rows


@dataclass(frozen=True)
class Trial:
    """A `Trial` is the last result of one config on one problem, and the stage of tuning that gave it."""

    gpu: str
    problem: Problem
    variant: str
    config: dict[str, Any]
    stage: str
    result: Result


@dataclass(frozen=True)
class ParamSensitivity:
    """A `ParamSensitivity` says how much one tunable affects time.

    For each of its values, `ratios` has the best time with that value over the variant's best, averaged over problems.
    """

    variant: str
    param: str
    ratios: dict[Any, float]

    @property
    def spread(self) -> float:
        """Return the worst value's ratio over the best one's."""
        return max(self.ratios.values()) / min(self.ratios.values())


def read_trials(kernel: str) -> list[Trial]:
    """Return the last result of each config, under each problem's latest driver, method and reference."""
    rows = [((row.gpu, *row.problem.items()), row) for row in read_kernel_rows(kernel)]
    latest = {case: row.setting for case, row in rows}
    last = {(case, row.variant, *row.config.items()): row for case, row in rows if row.setting == latest[case]}
    return [Trial(row.gpu, row.problem, row.variant, row.config, row.stage, row.result) for row in last.values()]


def param_sensitivities(trials: Iterable[Trial]) -> list[ParamSensitivity]:
    """Return the sensitivity of each tunable that took several values, by variant and then the largest first."""
    best: dict[tuple[str, str, str], dict[Any, float]] = defaultdict(dict)
    for trial in trials:
        if isinstance(trial.result, Timing):
            for param, value in trial.config.items():
                times = best[trial.variant, param, json.dumps(trial.problem)]
                times[value] = min(trial.result.us, times.get(value, trial.result.us))
    ratios: dict[tuple[str, str], dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (variant, param, _), times in best.items():
        if len(times) > 1:
            for value, us in times.items():
                ratios[variant, param][value].append(us / min(times.values()))
    found = [
        ParamSensitivity(
            variant, param, {value: statistics.geometric_mean(lists[value]) for value in sorted(lists, key=_order)}
        )
        for (variant, param), lists in ratios.items()
    ]
    return sorted(found, key=lambda effect: (effect.variant, -effect.spread, effect.param))


def failures(trials: Sequence[Trial]) -> list[tuple[Trial, Fault, int]]:
    """Return the first trial, its fault and the number of trials for each cause of failure, the commonest first."""
    causes = defaultdict(list)
    for trial in trials:
        if isinstance(trial.result, Fault):
            causes[trial.result.cause].append((trial, trial.result))
    return [(*ended[0], len(ended)) for ended in sorted(causes.values(), key=len, reverse=True)]


def _order(value: Any) -> tuple[bool, Any]:
    return isinstance(value, str), value
