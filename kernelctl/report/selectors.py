"""This module shows what a kernel's fitted selectors lose on the problems that played no part in fitting them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernelctl.report.page import Section, Table
from kernelctl.spec.fitted.model import HeldOutProblem, mean_and_worst_loss
from kernelctl.spec.fitted.storage import SUFFIX, read_document, read_held_out
from kernelctl.spec.manifest.model import describe
from kernelctl.wording import counted


class SelectorSummary(NamedTuple):
    """A `SelectorSummary` is what a file says of one selector. Reading it needs no manifest."""

    title: str
    held_out: tuple[HeldOutProblem, ...]

    def to_json(self) -> dict[str, Any]:
        loss, worst = mean_and_worst_loss(self.held_out) if self.held_out else (None, None)
        return {"selector": self.title, "held_out": len(self.held_out), "loss": loss, "worst": worst}


def read_summaries(path: Path) -> Iterator[SelectorSummary]:
    for row in read_document(path).elements():
        problem, held_out = (row.child(key, row.pairs().get(key)) for key in ("problem", "held_out"))
        title = f"{path.name.removesuffix(SUFFIX)} {describe(problem.pairs())}"
        yield SelectorSummary(title, read_held_out(held_out))


def selector_section(summary: SelectorSummary, with_charts: bool) -> Section:
    """Return a section with the selector's mean and worst loss, and each held-out problem, the worst first."""
    if not summary.held_out:
        return Section(summary.title, ["No problem was left to score this selector on."])
    mean, worst = (each - 1 for each in mean_and_worst_loss(summary.held_out))
    note = (
        f"At {counted(len(summary.held_out), 'problem')} that played no part in the fit, its config loses {mean:.1%} "
        f"on average and {worst:.1%} at worst to the best of all that compete there."
    )
    rows = [
        [
            describe(each.sizes),
            f"{each.us:.2f}",
            f"{each.best_us:.2f}",
            f"{each.us / each.best_us - 1:.1%}",
            str(each.tried),
        ]
        for each in sorted(summary.held_out, key=lambda each: each.best_us / each.us)
    ]
    table = Table(["problem", "µs", "best µs", "loss", "configs"], rows, 1)
    if not with_charts:
        return Section(summary.title, [note], table)
    from kernelctl.report import charts

    return Section(summary.title, [note], table, list(filter(None, [charts.selector_losses(summary.held_out)])))
