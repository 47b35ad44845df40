"""How `tune` looks: a live bar on a terminal, plain lines elsewhere, and a summary at the end."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kernelctl.cli.output import console, microseconds, print_table, rate, say, speed_up
from kernelctl.spec.problem import Case
from kernelctl.tuner.result import TuneResult, costs

MAX_EXAMPLES = 3  # of each cause of failure


class Display:
    def __init__(self) -> None:
        self._console = console(stderr=True)
        text = TextColumn("{task.description}", markup=False)
        columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), text)
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("enumerating configs", total=None)
        self._totals: list[int] = []

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def line(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def begin(self, total: int) -> None:
        self._totals.append(total)  # one for each model of GPU
        self._bar.update(self._task, total=sum(self._totals), description="compiling")
        if not self._console.is_terminal:
            self.line(f"{total} configs to try")

    def advance(self, case: Case, best_us: float | None, configs: int = 1) -> None:
        best = f": best so far {microseconds(best_us)} µs" if best_us else ""
        self._bar.update(self._task, advance=configs, description=f"{case}{best}")

    def finished(self, outcome: TuneResult) -> None:
        entry = outcome.entry
        result = f"{microseconds(entry.us)} µs" if entry and entry.us else outcome.status
        if outcome.segments:
            result = f"{len(outcome.segments)} {'estimated ' * (outcome.status == 'estimated')}entries"
        self.line(f"{outcome}: {result}" + (f" ({outcome.reason})" if outcome.reason else ""))


def summarise(outcomes: Sequence[TuneResult], is_capped: bool) -> None:
    rows = []
    for outcome in outcomes:
        if entry := outcome.entry:
            figures = (microseconds(entry.us) or "estimated", rate(*outcome.case.work(), entry.us))
            counts = (outcome.usage["occupancy"], entry.tried, len(outcome.faults))
            rows.append([outcome.case, entry.candidate, *figures, speed_up(entry.default_us, entry.us), *counts])
    if rows:
        print_table(["problem", "winner", "µs", "rate", "vs default", "blocks/SM", "tried", "failed"], rows, 2)
    for outcome in outcomes:
        if outcome.segments:
            _summarise_range(outcome)
    for kernel, cost in costs(outcomes).items():
        mean, worst = cost["slowdown"] - 1, cost["worst"] - 1
        kept = [f"{cost['configs']} config(s)"] * is_capped
        kept += ["one order of summation"] * any(e.batch_invariant and e.case.manifest.name == kernel for e in outcomes)
        say(f"{kernel}: keeping to {' and '.join(kept)} costs {mean:.1%} on average and {worst:.1%} at worst")
    for manifest in dict.fromkeys(outcome.case.manifest for outcome in outcomes if outcome.status == "measured"):
        if manifest.checked != "reference":
            say(f"{manifest.name} has no reference, so its entries say `checked: {manifest.checked}`", "yellow")
    for table in dict.fromkeys(outcome.table for outcome in outcomes if outcome.table):
        changed = any(outcome.changed for outcome in outcomes if outcome.table == table)
        say(f"{'Wrote' if changed else 'No change to'} {table}")


def _summarise_range(outcome: TuneResult) -> None:
    assert outcome.span
    axis, usage = outcome.span.axis, outcome.usage
    rows = [[e.span, e.candidate, microseconds(e.us) or "estimated", e.problem[axis]] for e in outcome.segments]
    say(str(outcome), "bold")
    print_table([axis, "winner", "µs", f"at {axis}"], rows, 2)
    say(f"{len(rows)} entries, from {usage['tried']} configs and {len(usage['sizes'])} sizes")
    if outcome.loss and outcome.worst:
        sizes = ", ".join(str(check.size) for check in outcome.checks)
        mean, worst = outcome.loss - 1, outcome.worst - 1
        say(f"At the untuned {axis}={sizes} they lose {mean:.1%} on average and {worst:.1%} at worst")
    elif outcome.status == "measured":
        say("No untuned size was checked")


def failures_by_cause(outcomes: Sequence[TuneResult]) -> list[str]:
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for outcome in outcomes:
        for candidate, fault in outcome.faults.items():
            groups[fault.cause].setdefault(f"{outcome.case.manifest.name} {candidate}", fault.detail)
        for candidate, notes in outcome.notes.items():
            groups["compiler note"].setdefault(f"{outcome.case.manifest.name} {candidate}", "; ".join(notes))
    lines = []
    for cause, details in groups.items():
        lines.append(f"{cause}: {len(details)} config(s)")
        lines += [f"  {config}: {detail}" for config, detail in list(details.items())[:MAX_EXAMPLES]]
    return lines
