"""These are the options of the regression gate, which `bench` and `report` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kernelctl.bench.regression_gate import THRESHOLD_PERCENT, RegressionGate
from kernelctl.bench.results_reader import load_run
from kernelctl.cli.numbers import Number
from kernelctl.errors import InputError

MAX_THRESHOLD_PERCENT = 1_000_000

_OPTIONS = [
    click.option(
        "--baseline",
        type=click.Path(path_type=Path),
        metavar="OLD.json",
        help="Exit with 1 if a case is slower than in these results, beyond both the threshold and the noise.",
    ),
    click.option(
        "--threshold",
        type=Number(0, MAX_THRESHOLD_PERCENT),
        metavar="PERCENT",
        help=f"The slowdown that is let through.  [default: {THRESHOLD_PERCENT:g}]",
    ),
    click.option("--allow-different", is_flag=True, help="Compare with a baseline from another GPU or method."),
]


def gate_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the gate's options to a command."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def open_gate(baseline: Path | None, threshold: float | None, allow_different: bool) -> RegressionGate | None:
    """Return the gate that the options ask for, or None without --baseline."""
    if baseline is None:
        if threshold is not None or allow_different:
            raise InputError("--threshold and --allow-different need --baseline")
        return None
    percent = THRESHOLD_PERCENT if threshold is None else threshold
    return RegressionGate(load_run(baseline), percent / 100, allow_different)
