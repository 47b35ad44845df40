"""This module writes the journal's trials as CSV, and as T4, the results format that auto-tuners share."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.report.journal_summary import Trial
from kernelctl.report.text import csv_of, prefixed
from kernelctl.spec.manifest.model import describe

# T4's `invalidity` for each cause of failure. Every other cause is `correctness`.
_INVALIDITY = {"compile_error": "compile", "timeout": "timeout"}
_INVALIDITY |= dict.fromkeys(["resources", "launch_error", "crash", "environment"], "runtime")


def trials_csv(trials: Sequence[Trial]) -> str:
    """Return CSV with a row for each trial."""
    records: list[list[Mapping[str, object]]] = []
    for trial in trials:
        result = trial.result
        outcome: dict[str, object] = {"stage": trial.stage, "status": "ok", "us": None, "noise": None, "detail": None}
        if isinstance(result, Fault):
            outcome |= {"status": result.cause, "detail": result.detail}
        else:
            outcome |= {"us": round(result.us, 3), "noise": round(result.noise, 4)}
        problem, config = prefixed("problem", trial.problem), prefixed("config", trial.config)
        records.append([{"gpu": trial.gpu}, problem, {"variant": trial.variant}, config, outcome])
    return csv_of(records)


def trials_t4(kernel: str, trials: Sequence[Trial]) -> str:
    """Return a T4 file of the trials, which must all be of one problem on one GPU model."""
    spaces = list(dict.fromkeys(f"{describe(trial.problem)} on {trial.gpu}" for trial in trials))
    if len(spaces) > 1:
        raise InputError(
            f"a T4 file holds one problem on one GPU, and the journal has {len(spaces)}; choose with -p and --gpu: "
            + "; ".join(spaces[:3])
            + "; ..." * (len(spaces) > 3)
        )
    several = len({trial.variant for trial in trials}) > 1
    # The unit is spelled as the files of other tuners spell it.
    metadata = {"timeunit": "miliseconds", "kernel": kernel, "problem": trials[0].problem, "gpu": trials[0].gpu}
    results = [_t4_result(trial, several) for trial in trials]
    return json.dumps({"schema_version": "1.0.0", "metadata": metadata, "results": results}, indent=1) + "\n"


def _t4_result(trial: Trial, with_variant: bool) -> dict[str, Any]:
    result = trial.result
    time: float | str
    if isinstance(result, Fault):
        invalidity, time, times = _INVALIDITY.get(result.cause, "correctness"), result.cause, {}
    else:
        invalidity, time, times = "correct", result.us / 1e3, {"runtimes": [us / 1e3 for us in result.samples]}
    return {
        "configuration": ({"variant": trial.variant} if with_variant else {}) | trial.config,
        "times": times,
        "invalidity": invalidity,
        "correctness": int(invalidity == "correct"),
        "measurements": [{"name": "time", "value": time, "unit": "ms"}],
        "objectives": ["time"],
    }
