"""The options of the regression gate, which `bench` and `report` share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kernelctl.bench.regression_gate import THRESHOLD_PERCENT, RegressionGate
from kernelctl.bench.results_reader import load_run
from kernelctl.errors import InputError

_OPTIONS = [
    click.option(
        "--baseline",
        type=click.Path(path_type=Path),
        metavar="OLD.json",
        help="Exit with 1 if a case is slower than in these results, beyond both the threshold and the noise.",
    ),
    click.option(
        "--threshold",
        type=click.FloatRange(min=0),
        metavar="PERCENT",
        help=f"The slowdown that is let through.  [default: {THRESHOLD_PERCENT:g}]",
    ),
    click.option("--allow-different", is_flag=True, help="Compare with a baseline from another GPU or method."),
]


def gate_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def open_gate(baseline: Path | None, threshold: float | None, allow_different: bool) -> RegressionGate | None:
    if baseline is None:
        if threshold is not None or allow_different:
            raise InputError("--threshold and --allow-different need --baseline")
        return None
    percent = THRESHOLD_PERCENT if threshold is None else threshold
    if not math.isfinite(percent):
        raise InputError(f"--threshold: expected a percentage, found {percent}")
    return RegressionGate(load_run(baseline), percent / 100, allow_different)
