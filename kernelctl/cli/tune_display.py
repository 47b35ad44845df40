"""This module draws `tune`: a live bar on a terminal, plain lines elsewhere, and a summary at the end."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar

from kernelctl.api.tune import TuneRun
from kernelctl.cli.output import console, microseconds, note, print_table, rate, say, speed_up
from kernelctl.spec.manifest.model import describe
from kernelctl.spec.problem import Case
from kernelctl.tuner.progress import Progress
from kernelctl.tuner.result import TuneResult, restriction_costs
from kernelctl.tuner.table_update import TableUpdate

MAX_EXAMPLES = 3  # of each cause of failure


class Display(Progress):
    """A `Display` shows a run's progress on stderr."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        text = TextColumn("{task.description}", markup=False)
        columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), text)
        self._bar = ProgressBar(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("enumerating configs", total=None)
        self._totals: list[int] = []

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def message(self, text: str) -> None:
        if self._console.is_terminal:
            self._console.print(text, soft_wrap=True)
        else:
            note(text)

    def begin(self, total: int) -> None:
        self._totals.append(total)  # one for each model of GPU
        self._bar.update(self._task, total=sum(self._totals), description="compiling")
        if not self._console.is_terminal:
            self.message(f"{total} configs to try")

    def advance(self, case: Case, best_us: float | None, configs: int = 1) -> None:
        best = f": best so far {microseconds(best_us)} µs" if best_us else ""
        self._bar.update(self._task, advance=configs, description=f"{case}{best}")

    def finished(self, result: TuneResult) -> None:
        entry = result.entry
        text = f"{microseconds(entry.us)} µs" if entry and entry.us else result.status
        if result.segments:
            text = f"{len(result.segments)} {'estimated ' * (result.status == 'estimated')}entries"
        self.message(f"{result}: {text}" + (f" ({result.reason})" if result.reason else ""))


def summarise(run: TuneRun) -> None:
    """Print the winners, what any restriction costs, and which tables changed."""
    results, is_capped, rows = run.results, bool(run.options.max_kernels), []
    for result in results:
        if entry := result.entry:
            figures = (microseconds(entry.us) or "estimated", rate(*result.case.work(), entry.us))
            counts = (result.usage["occupancy"], entry.tried, len(result.faults))
            rows.append([result.case, entry.candidate, *figures, speed_up(entry.default_us, entry.us), *counts])
    if rows:
        print_table(["problem", "winner", "µs", "rate", "vs default", "blocks/SM", "tried", "failed"], rows, 2)
    for result in results:
        if result.segments:
            _summarise_range(result)
    for kernel, cost in restriction_costs(results).items():
        mean, worst = cost["slowdown"] - 1, cost["worst"] - 1
        kept = [f"{cost['configs']} config(s)"] * is_capped
        kept += ["one order of summation"] * any(e.batch_invariant and e.case.manifest.name == kernel for e in results)
        say(f"{kernel}: keeping to {' and '.join(kept)} costs {mean:.1%} on average and {worst:.1%} at worst")
    for manifest in dict.fromkeys(result.case.manifest for result in results if result.status == "measured"):
        if manifest.checked != "reference":
            say(f"{manifest.name} has no reference, so its entries say `checked: {manifest.checked}`", "yellow")
    written = {result.table for result in results}
    for table in run.tables:
        if table.changed or table.path in written:
            say(f"{'Wrote' if table.changed else 'No change to'} {table.path}")


def _summarise_range(result: TuneResult) -> None:
    assert result.size_range
    axis, usage = result.size_range.axis, result.usage
    rows = [[e.size_range, e.candidate, microseconds(e.us) or "estimated", e.problem[axis]] for e in result.segments]
    say(str(result), "bold")
    print_table([axis, "winner", "µs", f"at {axis}"], rows, 2)
    say(f"{len(rows)} entries, from {usage['tried']} configs and {len(usage['sizes'])} sizes")
    if result.loss and result.worst:
        sizes = ", ".join(str(check.size) for check in result.checks)
        mean, worst = result.loss - 1, result.worst - 1
        say(f"At the untuned {axis}={sizes} they lose {mean:.1%} on average and {worst:.1%} at worst")
    elif result.status == "measured":
        say("No untuned size was checked")


def describe_findings(table: TableUpdate) -> list[str]:
    """Return lines that say which configs were wrong at sizes that were not tuned, and what follows from that."""
    found, lines = table.findings, []
    for variant in dict.fromkeys(failure.config.variant.name for failure in found.untuned):
        own = [failure for failure in found.untuned if failure.config.variant.name == variant]
        lines.append(
            f"{table.manifest.name}: {len(own)} config(s) of the variant {variant} failed at sizes that were not "
            "tuned, so they will serve only the problems that they won:"
        )
        for case, config, fault in own[:MAX_EXAMPLES]:
            lines.append(f"  {config} at {describe(case.problem)}: {fault.cause}: {fault.detail}")
        if rule := found.requirements.get(variant):
            lines.append(
                f"  Mend the kernel, or add `require: {rule}` to the variant. Then run `kernelctl tune --stale`."
            )
    if cleared := {each.candidate for each in found.cleared} - {each.candidate for each in found.rejected}:
        lines.append(f"{table.manifest.name}: {len(cleared)} config(s) that failed in an earlier run are served again")
    return lines


def describe_failures(results: Sequence[TuneResult]) -> list[str]:
    """Return lines that count the failed configs by cause, with a few examples of each."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for result in results:
        for candidate, fault in result.faults.items():
            groups[fault.cause].setdefault(f"{result.case.manifest.name} {candidate}", fault.detail)
        for candidate, notes in result.notes.items():
            groups["compiler note"].setdefault(f"{result.case.manifest.name} {candidate}", "; ".join(notes))
    lines = []
    for cause, details in groups.items():
        lines.append(f"{cause}: {len(details)} config(s)")
        lines += [f"  {config}: {detail}" for config, detail in list(details.items())[:MAX_EXAMPLES]]
    return lines
