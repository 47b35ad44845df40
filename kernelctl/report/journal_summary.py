"""What the journal knows: every config that was tried, how each tunable affects time, and why configs failed."""

import json
import sqlite3
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from kernelctl.errors import InputError, MachineError
from kernelctl.files import cache_folder
from kernelctl.measure.results import Fault, Result, Timing, result_from_json
from kernelctl.spec.manifest.model import Problem
from kernelctl.tuner.journal import FORMAT

_QUERY = "SELECT gpu, problem, setting, variant, config, stage, result FROM results WHERE kernel = ? ORDER BY rowid"


@dataclass(frozen=True)
class Trial:
    gpu: str
    problem: Problem
    variant: str
    config: dict[str, Any]
    stage: str
    result: Result


@dataclass(frozen=True)
class ParamSensitivity:
    """For each value of a tunable: the best time with it over the variant's best, averaged over the problems."""

    variant: str
    param: str
    ratios: dict[Any, float]

    @property
    def spread(self) -> float:
        return max(self.ratios.values()) / min(self.ratios.values())


def read_trials(kernel: str) -> list[Trial]:
    """The last result of each config. For each problem, only those under the latest driver, method and reference."""
    path = cache_folder() / "journal.sqlite"
    if not path.is_file():
        return []
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            if (found := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise InputError(f"{path}: format {found} is newer than this kernelctl reads (format {FORMAT})")
            rows = database.execute(_QUERY, [kernel]).fetchall()
    except sqlite3.Error as error:
        raise MachineError(f"{path}: {error}; move it away, or set KERNELCTL_CACHE to another folder") from None
    latest = {(gpu, problem): setting for gpu, problem, setting, *_ in rows}
    last = {
        (gpu, problem, variant, config): (stage, result)
        for gpu, problem, setting, variant, config, stage, result in rows
        if setting == latest[gpu, problem]
    }
    return [
        Trial(
            gpu, json.loads(problem), variant, json.loads(config), stage, result_from_json(json.loads(text)["result"])
        )
        for (gpu, problem, variant, config), (stage, text) in last.items()
    ]


def param_sensitivities(trials: Iterable[Trial]) -> list[ParamSensitivity]:
    """Of the tunables that took several values, those that matter most first."""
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
    """For each cause, the commonest first: the first trial that it ended, its fault, and how many it ended."""
    causes = defaultdict(list)
    for trial in trials:
        if isinstance(trial.result, Fault):
            causes[trial.result.cause].append((trial, trial.result))
    return [(*ended[0], len(ended)) for ended in sorted(causes.values(), key=len, reverse=True)]


def _order(value: Any) -> tuple[bool, Any]:
    return isinstance(value, str), value
