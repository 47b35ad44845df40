"""This module defines what measuring a config gives: a `Timing` if it works, and a `Fault` if it does not."""

import math
import statistics
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal

Cause = Literal[
    "compile_error",
    "resources",  # it compiles, but cannot be launched: registers, shared memory, arguments
    "launch_error",
    "wrong_value",
    "unwritten",
    "write_before",
    "write_after",
    "input_changed",
    "workspace_dirty",
    "crash",
    "timeout",
    "impossible_time",
    "no_reference",  # the inputs or the reference could not be made at a size that the config would serve
    "not_batch_invariant",
    "environment",  # not the config's fault, so it is tried again
]


@dataclass(frozen=True)
class Fault:
    """A `Fault` says why a config cannot be used for a case."""

    cause: Cause
    detail: str


@dataclass(frozen=True)
class Timing:
    """A `Timing` holds the times of a config that passed verification.

    In a comparison the configs take turns on the GPU, and each turn adds the same number of samples.
    """

    samples: tuple[float, ...]  # microseconds per call
    occupancy: int | None = None  # resident blocks per SM, from the driver
    clusters: int | None = None  # resident clusters on the card, from the driver
    turns: int = 1  # each gave an equal share of the samples
    disturbed: str | None = None  # why the time is not to be relied on

    @property
    def by_turn(self) -> list[tuple[float, ...]]:
        """Return the samples of each turn."""
        size = len(self.samples) // self.turns
        return [self.samples[start : start + size] for start in range(0, len(self.samples), size)]

    @cached_property
    def us(self) -> float:
        """Return the mean of the turns' medians, in microseconds, less the highest and lowest of three or more."""
        medians = sorted(map(statistics.median, self.by_turn))
        return statistics.fmean(medians[1:-1] or medians)

    @property
    def drift(self) -> float:
        """Return the fraction by which the time moves, within a turn or between turns."""
        third = math.ceil(len(self.samples) / self.turns / 3)
        levels = [statistics.median(part) for turn in self.by_turn for part in (turn[:third], turn[-third:])]
        return max(levels) / min(levels) - 1

    def then(self, turn: "Timing") -> "Timing":
        """Return this timing with another turn's samples added."""
        samples, disturbed = (*self.samples, *turn.samples), self.disturbed or turn.disturbed
        return replace(self, samples=samples, turns=self.turns + 1, disturbed=disturbed)

    @property
    def noise(self) -> float:
        """Return the samples' spread as a fraction of the time: a standard deviation that outliers do not sway."""
        us = self.us
        return 1.4826 * statistics.median(abs(sample - us) for sample in self.samples) / us


Result = Timing | Fault


@dataclass(frozen=True)
class GpuState:
    """A `GpuState` is one reading of whether a GPU is busy or throttled."""

    control: tuple[float, ...]  # microseconds for each of several equal parts of a fixed piece of work
    other_processes: int = 0
    throttles: tuple[str, ...] = ()


def result_to_json(result: Result) -> dict[str, Any]:
    """Return a result as the journal stores it."""
    return asdict(result)


def result_from_json(fields: dict[str, Any]) -> Result:
    """Return the result that `result_to_json` stored."""
    if "cause" in fields:
        return Fault(**fields)
    return replace(Timing(**fields), samples=tuple(fields["samples"]))
