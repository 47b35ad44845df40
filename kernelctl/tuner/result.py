"""This module defines the result of tuning one problem or range."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted.model import FittedModel, mean_and_worst_loss
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRange, SizeRegion, as_written

Status = Literal["measured", "estimated", "skipped", "failed"]


class ValidationPoint(NamedTuple):
    """A `ValidationPoint` has the times of a range's config and of the best one, at a size that was not tuned."""

    size: int
    us: float
    best_us: float
    tried: int


@dataclass
class TuneResult:
    """A `TuneResult` has a task's winner, and what became of every other config."""

    case: Case
    status: Status
    reason: str | None = None
    entry: Entry | None = None
    usage: Mapping[str, Any] = field(default_factory=dict)  # the winner's registers, occupancy and so on
    results: Mapping[Candidate, Result] = field(default_factory=dict)
    notes: Mapping[Candidate, list[str]] = field(default_factory=dict)  # from the compiler
    measured: int = 0  # configs that the journal did not have
    table: Path | None = None
    changed: bool = False
    weight: float = 1.0
    slowdown: float | None = None  # under a cap or batch invariance: the time over that of the problem's own winner
    batch_invariant: bool = False
    size_range: SizeRange | None = (
        None  # a range has segments in place of an entry, and only failures among its results
    )
    segments: Sequence[Entry] = ()
    checks: Sequence[ValidationPoint] = ()
    failed_at: Mapping[Candidate, Case] = field(default_factory=dict)  # for a range, where each config failed
    region: SizeRegion = ()  # several ranges have a fitted selector in place of entries
    selector: FittedModel | None = None

    def __str__(self) -> str:
        return str(replace(self.case, problem=as_written(self.case.problem, self.size_range, *self.region)))

    @property
    def entries(self) -> Sequence[Entry]:
        return [self.entry] if self.entry else self.segments

    @property
    def loss(self) -> float | None:
        """Return the geometric mean of the checks' slowdowns."""
        return statistics.geometric_mean(check.us / check.best_us for check in self.checks) if self.checks else None

    @property
    def worst(self) -> float | None:
        return max((check.us / check.best_us for check in self.checks), default=self.slowdown)

    @property
    def faults(self) -> dict[Candidate, Fault]:
        return {candidate: result for candidate, result in self.results.items() if isinstance(result, Fault)}

    def to_json(self) -> dict[str, Any]:
        entry = self.entry
        row: dict[str, Any] = {
            "kernel": self.case.manifest.name,
            "problem": as_written(self.case.problem, self.size_range, *self.region),
        }
        row |= {"status": self.status, "reason": self.reason}
        if entry:
            row |= {**entry.candidate.to_json(), "us": entry.us, "noise": entry.noise, "default_us": entry.default_us}
            row |= {"tried": entry.tried, **self.usage} | ({"sms": entry.sms} if entry.sms else {})
        if self.size_range:
            row |= {**self.usage, "entries": [segment.to_json(segment.gpu) for segment in self.segments]}
            row["checks"] = [{key: round(value, 3) for key, value in each._asdict().items()} for each in self.checks]
            row |= {"loss": self.loss and round(self.loss, 4), "worst": self.worst and round(self.worst, 4)}
        if model := self.selector:
            loss, worst = mean_and_worst_loss(model.held_out) if model.held_out else (None, None)
            row |= {**self.usage, "problems": model.problems, "measurements": model.measurements}
            row |= {"configs": len(model.entries), "cubins": len({c for entry in model.entries for c in entry.cubins})}
            row |= {"loss": loss and round(loss, 4), "worst": worst and round(worst, 4)}
            row |= {"held_out": [each._asdict() for each in model.held_out]}
            row["neighbour_distance"] = model.neighbour_distance
        row |= {"measured": self.measured, "table": self.table and str(self.table), "changed": self.changed}
        if self.slowdown is not None:
            row |= {"weight": self.weight, "slowdown": round(self.slowdown, 4)}
        row["failures"] = dict(Counter(fault.cause for fault in self.faults.values()))
        row["candidates"] = [{**candidate.to_json(), **_describe(result)} for candidate, result in self.results.items()]
        return row


def restriction_costs(results: Sequence[TuneResult]) -> dict[str, dict[str, Any]]:
    """Return, for each restricted kernel, its number of configs and its slowdowns' weighted mean and worst."""
    found = {}
    for kernel in dict.fromkeys(result.case.manifest.name for result in results if result.slowdown):
        own = [each for each in results if each.case.manifest.name == kernel]
        configs = {entry.candidate for each in own for entry in each.entries}
        slowdowns, worst, weights = zip(*((e.slowdown, e.worst, e.weight) for e in own if e.slowdown), strict=True)
        mean = math.exp(statistics.fmean(map(math.log, slowdowns), weights))
        found[kernel] = {"configs": len(configs), "slowdown": round(mean, 4), "worst": round(max(worst), 4)}
    return found


def _describe(result: Result) -> dict[str, Any]:
    if isinstance(result, Timing):
        marks = {"disturbed": result.disturbed} if result.disturbed else {}
        return {"status": "ok", "us": round(result.us, 3), "samples": len(result.samples), **marks}
    return {"status": "failed", "cause": result.cause, "reason": result.detail}
