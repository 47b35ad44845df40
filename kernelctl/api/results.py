"""This module defines what `kernelctl.tune` returns."""

import html
from collections.abc import Iterator, Sequence
from typing import Any

from kernelctl.api.failures import failures_of, run_command, runs_to_json
from kernelctl.api.tune import TuneRun
from kernelctl.errors import InputError, MachineError
from kernelctl.measure.results import Fault, Timing
from kernelctl.report.figures import microseconds, speed_up
from kernelctl.runtime.kernel import Kernel
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate, describe
from kernelctl.spec.size_range import as_written
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.verify.verifier import Failure
from kernelctl.wording import counted

MAX_SHOWN = 10  # of one problem's configs
_TEXT_COLUMNS = ("problem", "config", "winner", "result")


class TuneResults:
    """`TuneResults` holds what tuning found. It prints as a table, in a notebook too.

    `kernel` is the kernel that was tuned, which uses the winners. It is None for a workload of several kernels.
    """

    def __init__(self, runs: Sequence[TuneRun], kernel: Kernel | None) -> None:
        self._runs, self.kernel = runs, kernel
        self._results = [(run, result) for run in runs for result in run.results]

    @property
    def best(self) -> dict[str, Any]:
        """Return the params of the winner, if one problem was tuned."""
        if len(entries := [entry for _, result in self._results for entry in result.entries]) != 1:
            raise InputError(f"there are {len(entries)} winners, so none is the best; `rows` marks them all")
        return dict(entries[0].candidate.config)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Return a dict for each config of each problem, the winner first, and then by time.

        It has the problem's values, the params, and `kernel`, `gpu`, `variant`, `us`, `winner`, `status` and `reason`.
        Of a range, only the winners and the failures are listed.
        """
        return [row for run, result in self._results for row in _rows(run, result)]

    @property
    def failures(self) -> list[dict[str, Any]]:
        """Return a dict for each failure, at the tuned sizes and at others, with the `command` that repeats it."""
        found = [(run, each) for run, result in self._results for each in failures_of(run, result)]
        found += [(run, each) for run in self._runs for table in run.tables for each in table.findings.untuned]
        return [
            {"problem": dict(case.problem), **config.to_json(), "cause": fault.cause, "reason": fault.detail}
            | {"command": run_command(run, Failure(case, config, fault))}
            for run, (case, config, fault) in found
        ]

    def to_pandas(self) -> Any:
        """Return `rows` as a pandas DataFrame."""
        try:
            import pandas
        except ImportError:
            raise MachineError("to_pandas needs pandas; run: pip install pandas") from None
        return pandas.DataFrame(self.rows)

    def to_json(self) -> dict[str, Any]:
        """Return the value that `kernelctl tune --json` prints."""
        return runs_to_json(self._runs)

    def __repr__(self) -> str:
        title, table, notes = self._summary()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        align = [str.ljust if heading in _TEXT_COLUMNS else str.rjust for heading in table[0]]
        lines = ["  ".join(pad(cell, n) for pad, cell, n in zip(align, row, widths, strict=True)) for row in table]
        return "\n".join([title, *map(str.rstrip, lines), *notes])

    def _repr_html_(self) -> str:
        title, (headings, *rows), notes = self._summary()
        sides = ["left" if heading in _TEXT_COLUMNS else "right" for heading in headings]

        def line(tag: str, cells: list[str]) -> str:
            pairs = zip(sides, map(html.escape, cells), strict=True)
            return "".join(["<tr>", *(f'<{tag} style="text-align:{a}">{text}</{tag}>' for a, text in pairs), "</tr>"])

        body = "".join(line("td", row) for row in rows)
        table = f"<table><thead>{line('th', headings)}</thead><tbody>{body}</tbody></table>"
        return "".join([f"<p><b>{html.escape(title)}</b></p>", table, *(f"<p>{html.escape(n)}</p>" for n in notes)])

    def _summary(self) -> tuple[str, list[list[str]], list[str]]:
        """Return a title, a table with its headings first, and notes: one problem's configs, or else the winners."""
        gpus, notes = ", ".join(run.gpu.name for run in self._runs), []
        results = [result for _, result in self._results]
        if len(results) == 1 and (winner := results[0].entry) and winner.us:
            title, ranked = f"{results[0]} on {gpus}", _ranked(results[0])
            table = [["config", "µs", "vs default", "result"]]
            for config, us, fault in ranked[:MAX_SHOWN]:
                verdict = "winner" if config == winner.candidate else fault.cause if fault else ""
                table.append([_label(results[0], config), *_figures(us, winner.default_us), verdict])
            if hidden := ranked[MAX_SHOWN:]:
                notes.append(f"and {len(hidden)} more, of which {sum(bool(fault) for *_, fault in hidden)} failed")
        else:
            title, table = f"Winners on {gpus}", [["problem", "winner", "µs", "vs default", "tried", "failed"]]
            for result in results:
                table += [_winner_row(result, entry) for entry in result.entries]
        notes += [f"{each}: {line}" for each in results if each.selector for line in each.selector.summary()]
        notes += [f"{result}: {result.reason}" for result in results if result.reason]
        for update in (update for run in self._runs for update in run.tables):
            name, checked = update.manifest.name, update.manifest.checked
            if checked != "reference":
                notes.append(f"{name} has no reference, so its configs were checked as: {checked}")
            if wrong := update.findings.untuned:
                notes.append(
                    f"{counted(len(wrong), 'config')} of {name} failed at other sizes, and will not serve them"
                )
        return title, table, notes


def _ranked(result: TuneResult) -> list[tuple[Candidate, float | None, Fault | None]]:
    """Return each config with its time or its fault: the winner, the others by time, and then the failures."""
    winner = result.entry
    times = {config: each.us for config, each in result.results.items() if isinstance(each, Timing)}
    others = sorted((config for config in times if not winner or config != winner.candidate), key=times.__getitem__)
    return [
        *([(winner.candidate, winner.us, None)] if winner else []),
        *((config, round(times[config], 3), None) for config in others),
        *((config, None, fault) for config, fault in result.faults.items()),
    ]


def _rows(run: TuneRun, result: TuneResult) -> Iterator[dict[str, Any]]:
    whole = as_written(result.case.problem, result.size_range, *result.region)
    listed = [(as_written(e.problem, e.size_range), e.candidate, e.us, None, True) for e in result.segments]
    winner = result.entry and result.entry.candidate
    for problem, config, us, fault, has_won in [*listed, *((whole, *e, e[0] == winner) for e in _ranked(result))]:
        about = {"kernel": result.case.manifest.name, "gpu": run.gpu.name, "variant": config.variant.name}
        status = fault.cause if fault else "ok" if us else "estimated"
        outcome = {"us": us, "winner": has_won, "status": status, "reason": fault.detail if fault else None}
        own = {name + "_" * (name in about | outcome): value for name, value in {**problem, **config.config}.items()}
        yield about | own | outcome


def _label(result: TuneResult, config: Candidate) -> str:
    return str(config) if len(result.case.manifest.variants) > 1 or not config.config else describe(config.config)


def _figures(us: float | None, default_us: float | None) -> list[str]:
    return [microseconds(us) or "-", speed_up(default_us, us) or "-"]


def _winner_row(result: TuneResult, entry: Entry) -> list[str]:
    problem = f"{result.case.manifest.name} {describe(as_written(entry.problem, entry.size_range))}"
    counts = [str(entry.tried), str(len(result.faults))]
    return [problem, _label(result, entry.candidate), *_figures(entry.us, entry.default_us), *counts]
