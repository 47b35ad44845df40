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
# A case has two times, and gets whichever of their verdicts comes first here.
_PRECEDENCE: list[Verdict] = ["slower", "within noise", "faster", "same"]


@dataclass(frozen=True)
class TimeChange:
    """This is how one time differs between the baseline and the new run."""

    old_us: float | None = None
    new_us: float | None = None
    noise: float | None = None  # how large a change noise explains, as a fraction

    @property
    def slowdown(self) -> float | None:
        """Return the fraction by which the time grew, or None unless both runs have a time."""
        return self.new_us / self.old_us - 1 if self.old_us and self.new_us else None

    def to_json(self) -> dict[str, float | None]:
        figures = {"baseline_us": self.old_us, "us": self.new_us, "slowdown": self.slowdown, "noise": self.noise}
        return {key: value and round(value, 4) for key, value in figures.items()}


@dataclass(frozen=True)
class Change:
    """This is the verdict on one case. It has an `in_model` change only if both runs have that time."""

    case: Measurement
    verdict: Verdict
    chained: TimeChange
    in_model: TimeChange | None = None

    def to_json(self) -> dict[str, Any]:
        case = {"kernel": self.case.kernel, "problem": dict(self.case.problem), "verdict": self.verdict}
        return {**case, **self.chained.to_json(), "in_model": self.in_model and self.in_model.to_json()}

    def __str__(self) -> str:
        in_model = f" chained, {self.in_model.slowdown:+.1%} in-model" if self.in_model else ""
        return f"{self.case} ({self.chained.slowdown:+.1%}{in_model})"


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
        return changes + [Change(row, "missing", TimeChange(old_us=row.us)) for row in old.values()]

    def enforce(self, changes: Sequence[Change]) -> None:
        """Raise an error if any case is slower, or if no case could be compared."""
        if all(change.chained.slowdown is None for change in changes):
            raise InputError(f"{self.baseline.file}: no case has a time in both runs, so nothing was compared")
        if slower := [str(change) for change in changes if change.verdict == "slower"]:
            raise KernelctlError(f"slower than {self.baseline.file}: {', '.join(slower)}")

    def _change(self, old: Measurement | None, new: Measurement) -> Change:
        if not new.us:
            return Change(new, "not timed", TimeChange(old_us=old.us if old else None))
        if not old or not old.us:
            return Change(new, "added", TimeChange(new_us=new.us))
        chained, in_model = TimeChange(old.us, new.us, DEVIATIONS * math.hypot(old.noise, new.noise)), None
        if old.in_model_us and new.in_model_us:
            noise = DEVIATIONS * math.hypot(old.in_model_noise, new.in_model_noise)
            in_model = TimeChange(old.in_model_us, new.in_model_us, noise)
        verdicts = [self._verdict(change) for change in (chained, in_model) if change]
        return Change(new, min(verdicts, key=_PRECEDENCE.index), chained, in_model)

    def _verdict(self, change: TimeChange) -> Verdict:
        slowdown = round(change.slowdown or 0, 9)  # so that exactly the threshold is not beyond it
        if abs(slowdown) <= self.threshold:
            return "same"
        if abs(slowdown) <= (change.noise or 0):
            return "within noise"
        return "slower" if slowdown > 0 else "faster"
