"""What tuning one problem came to."""

from collections import Counter
from collections.abc import Mapping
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

    @property
    def faults(self) -> dict[Candidate, Fault]:
        return {candidate: result for candidate, result in self.results.items() if isinstance(result, Fault)}

    def to_json(self) -> dict[str, Any]:
        entry = self.entry
        row: dict[str, Any] = {"kernel": self.case.manifest.name, "problem": dict(self.case.problem)}
        row |= {"status": self.status, "reason": self.reason}
        if entry:
            row |= {**entry.candidate.to_json(), "us": entry.us, "noise": entry.noise, "default_us": entry.default_us}
            row |= {"tried": entry.tried, **self.usage}
        row |= {"measured": self.measured, "table": self.table and str(self.table), "changed": self.changed}
        row["failures"] = dict(Counter(fault.cause for fault in self.faults.values()))
        row["candidates"] = [{**candidate.to_json(), **_describe(result)} for candidate, result in self.results.items()]
        return row


def _describe(result: Result) -> dict[str, Any]:
    if isinstance(result, Timing):
        return {"status": "ok", "us": round(result.us, 3), "samples": len(result.samples)}
    return {"status": "failed", "cause": result.cause, "reason": result.detail}
