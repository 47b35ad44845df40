"""This module shows a run's progress: as a live bar on a terminal or in a notebook, and as plain lines elsewhere."""

import html
import sys
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as RichProgress

from kernelctl.measure.interference import OPEN_ELSEWHERE
from kernelctl.report.figures import microseconds
from kernelctl.spec.problem import Case
from kernelctl.tuner.progress import Progress
from kernelctl.tuner.result import TuneResult
from kernelctl.wording import counted

REDRAW_SECONDS = 0.2  # in a notebook


class ProgressBar(Progress):
    """A `ProgressBar` draws on a console while it is entered. If that is no terminal, it passes lines to `write`."""

    def __init__(self, console: Console, write: Callable[[str], None]) -> None:
        self._console, self._write = console, write
        text = TextColumn("{task.description}", markup=False)
        columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), text)
        self._bar = RichProgress(*columns, console=console, transient=True, disable=not console.is_terminal)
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
            self._write(text)

    def begin(self, total: int) -> None:
        self._totals.append(total)  # one for each model of GPU
        self._bar.update(self._task, total=sum(self._totals), description="compiling")
        if not self._console.is_terminal:
            self.message(f"{counted(total, 'config')} to try")

    def advance(self, case: Case, best_us: float | None, configs: int = 1) -> None:
        best = f": best so far {microseconds(best_us)} µs" if best_us else ""
        self._bar.update(self._task, advance=configs, description=f"{case}{best}")

    def finished(self, result: TuneResult) -> None:
        entry = result.entry
        text = f"{microseconds(entry.us)} µs" if entry and entry.us else result.status
        if result.segments:
            kind = "estimated " * (result.status == "estimated")
            text = counted(len(result.segments), f"{kind}entry", f"{kind}entries")
        if result.selector:
            text = f"a selector among {counted(len(result.selector.entries), 'config')}"
        self.message(f"{result}: {text}" + (f" ({result.reason})" if result.reason else ""))


class _ProgramBar(ProgressBar):
    """A `_ProgramBar` is for a Python program, which is likely to have the GPU open itself."""

    def __init__(self, is_terminal: bool | None = None) -> None:
        plain = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
        console = Console(stderr=True, force_terminal=is_terminal, **plain)  # type: ignore[arg-type]
        super().__init__(console, lambda text: print(text, file=sys.stderr))

    def message(self, text: str) -> None:
        if not text.endswith(OPEN_ELSEWHERE):
            super().message(text)


class _NotebookBar(_ProgramBar):
    """A `_NotebookBar` is an HTML element that is updated in place, which needs no widgets."""

    def __init__(self) -> None:
        super().__init__(is_terminal=False)
        self._display = sys.modules["IPython"].display.display(self, display_id=True)
        self._drawn = 0.0

    def __exit__(self, *_: object) -> None:
        self._display.update(self)

    def advance(self, case: Case, best_us: float | None, configs: int = 1) -> None:
        super().advance(case, best_us, configs)
        if time.monotonic() - self._drawn >= REDRAW_SECONDS:
            self._drawn = time.monotonic()
            self._display.update(self)

    def __repr__(self) -> str:
        task = self._bar.tasks[0]
        return f"{task.completed:.0f}/{task.total or 0:.0f} {task.description}"

    def _repr_html_(self) -> str:
        task = self._bar.tasks[0]
        state = f' value="{task.completed:.0f}" max="{task.total:.0f}"' if task.total else ""
        return f"<progress{state}></progress> {html.escape(repr(self))}"


def progress_bar() -> ProgressBar:
    """Return the bar that suits where this program runs."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return _NotebookBar() if hasattr(shell, "kernel") else _ProgramBar()
