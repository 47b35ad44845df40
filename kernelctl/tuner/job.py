"""This module has what tuning one problem and tuning a range have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelctl.compiler.request import compiler_for
from kernelctl.runtime.entry_check import symbols_of
from kernelctl.spec.entry import METHOD, Entry
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.spec.workload import Task
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.base import ConfigFilter, Evaluator
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.table_update import TableUpdate
from kernelctl.tuner.verify.verifier import Failure

OUT_OF_TIME = "the time ran out before a config was found"


class WeightedProblem(NamedTuple):
    """A `WeightedProblem` is a measured problem, for --max-kernels to weigh against the others."""

    evaluator: Evaluator
    winner: Candidate
    weight: float


class TuneJob(ABC):
    """A `TuneJob` tunes one task. With several GPUs, several jobs run at once.

    Its methods are called in the order below. Those between `screen` and `finish` serve only --batch-invariant and
    --max-kernels, under which one problem's choice depends on the others'.
    """

    def __init__(self, context: TuneContext, task: Task, table: TableUpdate) -> None:
        """Prepare the job, and raise InputError if its task cannot be tuned."""
        self.context, self.task, self.table = context, task, table
        self.sms = context.gpu.cap(task.sms or context.options.sms)
        self.case = Case.nominal(task.manifest, task.problem, context.gpu.capped(self.sms))
        self.ended: TuneResult | None = None  # set if the job can go no further

    @abstractmethod
    def size(self) -> int:
        """Return about how many configs the job will try."""

    @abstractmethod
    def start_compiling(self) -> None:
        """Queue every candidate for compilation. It is not called under a budget, where the search chooses."""

    @abstractmethod
    def screen(self, problems_left: int) -> None:
        """Take a first look at the configs. A time budget is shared with the problems that are left."""

    def working_configs(self) -> list[Candidate]:
        """Return the configs that have worked so far. A job that has none takes no part in a joint choice."""
        return []

    def losses(self, groups: Sequence[Sequence[Candidate]]) -> list[float]:
        """Return, for each group, the log of the slowdown if only its configs may win, or infinity if none can."""
        return [0] * len(groups)

    def restrict(self, admits: ConfigFilter) -> None:  # noqa: B027
        """Let only the configs that `admits` accepts win."""

    def weighted_problems(self) -> list[WeightedProblem]:
        """Return the measured problems that stand for this job when configs are shared."""
        return []

    def keep(self, kept: Sequence[Candidate], chosen: Sequence[tuple[Candidate, float]]) -> None:  # noqa: B027
        """Use only the shared configs. `chosen` has the config and the slowdown of each weighted problem."""

    @abstractmethod
    def finish(self, problems_left: int) -> TuneResult:
        """Decide the winners, and return them."""

    @abstractmethod
    def evaluators(self) -> Iterable[Evaluator]:
        """Return the evaluator of each case that the job has visited."""

    def failures(self) -> list[Failure]:
        return [Failure(each.case, *pair) for each in self.evaluators() for pair in each.faults().items()]

    def _entry(self, evaluator: Evaluator, winner: Candidate, tried: int, default: Candidate | None) -> Entry:
        """Return the winner's entry, which is an estimate unless the evaluator has timed it."""
        case, compiled = evaluator.case, evaluator.compiled[winner]
        entry = Entry(
            case.problem,
            winner,
            self.context.gpu,
            self.sms,
            tried=tried,
            cubins=tuple(cubin.hash for cubin in compiled.cubins),
            symbols=symbols_of(compiled.cubins),
            launch=compiled.plan.hash,
            compiler=compiler_for(case.gpu.target, winner.variant),
            partial=not self.context.space_filter.is_whole,
        )
        timing, of_default = evaluator.timing(winner), evaluator.timing(default)
        if not timing:
            return entry
        return replace(
            entry,
            us=_rounded(timing.us),
            noise=round(timing.noise, 4),
            default_us=_rounded(of_default.us) if of_default else None,
            checked=case.manifest.checked,
            method=METHOD,
        )


def _rounded(us: float) -> float:
    return float(f"{us:.4g}")
