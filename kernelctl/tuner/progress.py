"""This module defines how a tuning run reports its progress."""

from kernelctl.spec.problem import Case
from kernelctl.tuner.result import TuneResult


class Progress:
    """A `Progress` is told what a run is doing, from any thread. This base class ignores it all."""

    def message(self, text: str) -> None:
        """Report something that the user should know now, such as a wait for the GPU."""

    def begin(self, total: int) -> None:
        """Report how many configs there are to try, over all the problems of one GPU model."""

    def advance(self, case: Case, best_us: float | None, configs: int = 1) -> None:
        """Report that more configs have been tried for a case."""

    def finished(self, result: TuneResult) -> None:
        """Report a problem's result, once it is in the table."""
