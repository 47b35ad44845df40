"""What tuning one problem came to."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.spec.manifest import Candidate
from kernelctl.spec.problem import Case
from kernelctl.spec.table import Entry

Status = Literal["measured", "estimated", "skipped", "failed"]


@dataclass
class Outcome:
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
    slowdown: float | None = None  # under --max-kernels: the entry's time over that of the problem's own winner

    @property
    def faults(self) -> dict[Candidate, Fault]:
        return {candidate: result for candidate, result in self.results.items() if isinstance(result, Fault)}

    def to_json(self) -> dict[str, Any]:
        entry = self.entry
        row: dict[str, Any] = {"kernel": self.case.manifest.name, "problem": dict(self.case.problem)}
        row |= {"status": self.status, "reason": self.reason}
        if entry:
            row |= {**entry.candidate.to_json(), "us": entry.us, "noise": entry.noise, "default_us": entry.default_us}
            row |= {"tried": entry.tried, **self.usage} | ({"sms": entry.sms} if entry.sms else {})
        row |= {"measured": self.measured, "table": self.table and str(self.table), "changed": self.changed}
        if self.slowdown is not None:
            row |= {"weight": self.weight, "slowdown": round(self.slowdown, 4)}
        row["failures"] = dict(Counter(fault.cause for fault in self.faults.values()))
        row["candidates"] = [{**candidate.to_json(), **_describe(result)} for candidate, result in self.results.items()]
        return row


def cap_costs(outcomes: Sequence[Outcome]) -> dict[str, dict[str, Any]]:
    """For each kernel under --max-kernels: its configs, and the weighted geometric mean and worst of its slowdowns."""
    costs = {}
    for kernel in dict.fromkeys(outcome.case.manifest.name for outcome in outcomes if outcome.slowdown):
        rows = [
            (each.entry.candidate, each.slowdown, each.weight)
            for each in outcomes
            if each.entry and each.slowdown and each.case.manifest.name == kernel
        ]
        configs, slowdowns, weights = zip(*rows, strict=True)
        mean = math.exp(statistics.fmean(map(math.log, slowdowns), weights))
        costs[kernel] = {"configs": len(set(configs)), "slowdown": round(mean, 4), "worst": round(max(slowdowns), 4)}
    return costs


def _describe(result: Result) -> dict[str, Any]:
    if isinstance(result, Timing):
        return {"status": "ok", "us": round(result.us, 3), "samples": len(result.samples)}
    return {"status": "failed", "cause": result.cause, "reason": result.detail}
