"""What measuring a config gives."""

import statistics
from dataclasses import asdict, dataclass
from typing import Any, Literal

METHOD = "cold-1"  # changes whenever times or checks stop being comparable with earlier ones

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
    "environment",  # not the config's fault, so it is tried again
]


@dataclass(frozen=True)
class Fault:
    cause: Cause
    detail: str


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # microseconds per call
    occupancy: int | None = None  # resident blocks per SM, from the driver
    clusters: int | None = None  # resident clusters on the card, from the driver

    @property
    def us(self) -> float:
        return statistics.median(self.samples)

    @property
    def noise(self) -> float:
        """The samples' spread as a fraction of their median: a standard deviation that outliers do not sway."""
        us = self.us
        return 1.4826 * statistics.median(abs(sample - us) for sample in self.samples) / us


Result = Timing | Fault


def result_to_json(result: Result) -> dict[str, Any]:
    return asdict(result)


def result_from_json(fields: dict[str, Any]) -> Result:
    if "cause" in fields:
        return Fault(**fields)
    return Timing(tuple(fields["samples"]), fields["occupancy"], fields["clusters"])
