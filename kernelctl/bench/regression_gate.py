"""This module compares a run of `bench` with an earlier one, and fails if a case has become slower."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kernelctl.bench.results_reader import Machine, Measurement, Run
from kernelctl.errors import InputError, KernelctlError

THRESHOLD_PERCENT = 5.0
# A change within this many standard deviations counts as noise. They are those of single samples, not of the median,
# because the samples of one run drift together, so taking more of them does not make the median more certain.
DEVIATIONS = 2

Verdict = Literal["slower", "within noise", "same", "faster", "added", "missing", "not timed"]


@dataclass(frozen=True)
class Change:
    """This is how one case's time differs between the baseline and the new run."""

    case: Measurement
    verdict: Verdict
    old_us: float | None = None
    new_us: float | None = None
    noise: float | None = None  # how large a change noise explains, as a fraction

    @property
    def slowdown(self) -> float | None:
        """Return the fraction by which the time grew, or None unless both runs have a time."""
        return self.new_us / self.old_us - 1 if self.old_us and self.new_us else None

    def to_json(self) -> dict[str, Any]:
        figures = {"baseline_us": self.old_us, "us": self.new_us, "slowdown": self.slowdown, "noise": self.noise}
        rounded = {key: value and round(value, 4) for key, value in figures.items()}
        return {"kernel": self.case.kernel, "problem": dict(self.case.problem), "verdict": self.verdict, **rounded}


@dataclass(frozen=True)
class RegressionGate:
    """This compares runs with a baseline, as `--baseline` asks."""

    baseline: Run
    threshold: float  # as a fraction
    allow_different: bool = False

    def check_comparable(self, machine: Machine) -> None:
        """Raise InputError if the baseline's GPU model, timing method or SM count differs, unless that is allowed."""
        old = self.baseline.machine
        facts = {
            "GPU": (old.gpu, machine.gpu),
            "method": (old.method, machine.method),
            "number of SMs": (old.sms_cap or old.sms, machine.sms_cap or machine.sms),
        }
        for what, (theirs, ours) in facts.items():
            if theirs != ours and not self.allow_different:
                raise InputError(
                    f"{self.baseline.file}: its {what} is {theirs}, and this run's is {ours}; "
                    "--allow-different compares them anyway"
                )

    def changes(self, run: Run) -> list[Change]:
        """Return a verdict for each case of the run, and then for each case that only the baseline has."""
        self.check_comparable(run.machine)
        old = {row.key: row for row in self.baseline.rows}
        changes = [self._change(old.pop(row.key, None), row) for row in run.rows]
        return changes + [Change(row, "missing", old_us=row.us) for row in old.values()]

    def enforce(self, changes: Sequence[Change]) -> None:
        """Raise an error if any case is slower, or if no case could be compared."""
        if all(change.slowdown is None for change in changes):
            raise InputError(f"{self.baseline.file}: no case has a time in both runs, so nothing was compared")
        if slower := [f"{c.case} ({c.slowdown:+.1%})" for c in changes if c.verdict == "slower"]:
            raise KernelctlError(f"slower than {self.baseline.file}: {', '.join(slower)}")

    def _change(self, old: Measurement | None, new: Measurement) -> Change:
        if not new.us:
            return Change(new, "not timed", old_us=old.us if old else None)
        if not old or not old.us:
            return Change(new, "added", new_us=new.us)
        slowdown = round(new.us / old.us - 1, 9)  # so that exactly the threshold is not beyond it
        noise = DEVIATIONS * math.hypot(old.noise, new.noise)
        verdict: Verdict = "slower" if slowdown > 0 else "faster"
        if abs(slowdown) <= self.threshold:
            verdict = "same"
        elif abs(slowdown) <= noise:
            verdict = "within noise"
        return Change(new, verdict, old.us, new.us, noise)
