"""What tuning one problem and tuning a range have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from kernelctl.compiler.pool import CompilerPool
from kernelctl.compiler.request import compiler_for
from kernelctl.errors import InputError
from kernelctl.files import cache_folder
from kernelctl.measure.results import METHOD, Timing
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space, defaults
from kernelctl.spec.tables.table import Entry
from kernelctl.spec.target import GpuModel
from kernelctl.spec.workload import Task
from kernelctl.tuner.candidates import MAX_EXPLAINED, SpaceFilter
from kernelctl.tuner.journal import CaseJournal, Journal
from kernelctl.tuner.race import Race
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.search.budget import Budget
from kernelctl.tuner.search.loop import SAMPLE, SearchLoop, Spread, Trial
from kernelctl.tuner.search.warm_start import WarmStart

MAX_EXHAUSTIVE = 1_000_000  # configs of one problem, without a budget
OUT_OF_TIME = "the time ran out before a config was found"

ConfigFilter = Callable[[Candidate], bool]


class Progress(Protocol):
    def begin(self, total: int) -> None:
        """How many configs there are, over all the problems."""

    def advance(self, case: Case, best_us: float | None, configs: int = 1) -> None: ...


@dataclass(frozen=True)
class TuneOptions:
    tables: Path
    space_filter: SpaceFilter
    sms: int | None = None
    thorough: bool = False
    budget: Budget | None = None
    other_tables: Sequence[Path] = ()  # read only, for where a search starts
    max_kernels: int | None = None
    batch_invariant: bool = False


@dataclass(frozen=True)
class TuneContext:
    """With GPUs and a journal it measures. Without, it estimates."""

    gpu: GpuModel
    options: TuneOptions
    pool: CompilerPool
    progress: Progress
    gear: tuple[RunnerPool, Journal] | None
    warm_start: WarmStart

    @property
    def spread(self) -> Spread:
        return self.gear[0].each_config if self.gear else map

    def race(self, case: Case) -> Race | None:
        if self.gear is None:
            return None
        runner, journal = self.gear
        page = CaseJournal(journal, case, runner.card, self.pool, runner.deadline)
        return Race(case, runner, page, self.options.thorough, cache_folder() / "dumps" if self.pool.debug else None)

    @contextmanager
    def attending(self, case: Case) -> Iterator[None]:
        if self.gear is None:
            yield
            return
        with self.gear[0].attending(case):
            yield

    def plans(self, case: Case) -> tuple[Space, dict[Candidate, Plan]]:
        """The case's configs or, if a budget cannot reach them all, a sample of them."""
        space, budget = self.options.space_filter.space(case), self.options.budget
        if not budget and space.size > MAX_EXHAUSTIVE:
            raise InputError(f"{case}: {space.size:,} configs are too many to try them all; give a --budget")
        limit = None if not budget or space.size <= budget.count <= MAX_EXHAUSTIVE else SAMPLE
        return space, dict(space.draw(limit)) or dict(space.draw(MAX_EXPLAINED))

    def search(
        self, case: Case, space: Space, plans: dict[Candidate, Plan], first: list[Candidate], trial: Trial, ends: float
    ) -> None:
        """Try every config, or those that the budget's search asks for."""
        if budget := self.options.budget:
            known = [*first, *self.warm_start.near(case, space), *defaults(case.manifest, case.gpu.target)]
            SearchLoop(case, space, plans, self.pool, budget, self.spread).run(known, trial, ends)
        else:
            list(self.spread(trial, sorted(plans, key=lambda candidate: candidate not in first)))


class WeightedProblem(NamedTuple):
    """A problem that has been measured, for --max-kernels to weigh."""

    race: Race
    winner: Candidate
    weight: float


class TuneJob(ABC):
    """One task. Its steps come in this order, and those between `survey` and `finish` are optional.

    With several GPUs, several jobs run at once.
    """

    def __init__(self, context: TuneContext, task: Task) -> None:
        """Refuses bad input."""
        self.context, self.task, self.sms = context, task, context.gpu.cap(task.sms or context.options.sms)
        self.case = Case.nominal(task.manifest, task.problem, context.gpu.capped(self.sms))
        self.ended: TuneResult | None = None  # if it can go no further

    @abstractmethod
    def size(self) -> int:
        """About how many configs it will try."""

    @abstractmethod
    def start_compiling(self) -> None:
        """Without a budget, only."""

    @abstractmethod
    def survey(self, problems_left: int) -> None:
        """Take a first look at the configs."""

    @abstractmethod
    def tried(self) -> list[Candidate]:
        """The configs that have worked so far."""

    @abstractmethod
    def losses(self, groups: Sequence[Sequence[Candidate]]) -> list[float]:
        """For each group, the log of the slowdown if only its configs may win. Infinite if they will not do."""

    @abstractmethod
    def hold(self, admits: ConfigFilter) -> None:
        """Only these may win."""

    @abstractmethod
    def samples(self) -> list[WeightedProblem]: ...

    @abstractmethod
    def keep(self, kept: Sequence[Candidate], chosen: Sequence[tuple[Candidate, float]]) -> None:
        """Keep to a cap's configs. `chosen` has the one for each sample, and its slowdown."""

    @abstractmethod
    def finish(self, problems_left: int) -> TuneResult: ...

    def _entry(
        self,
        case: Case,
        winner: Candidate,
        build: CompiledConfig,
        tried: int,
        results: Mapping[Candidate, object],
        default: Candidate | None,
    ) -> Entry:
        """An estimate, unless the winner has a timing among the results."""
        entry = Entry(
            case.problem,
            winner,
            self.context.gpu,
            self.sms,
            tried=tried,
            cubins=tuple(cubin.hash for cubin in build.cubins),
            launch=build.plan.hash,
            compiler=compiler_for(case.gpu.target),
            partial=not self.context.options.space_filter.is_whole,
        )
        timing, of_default = results.get(winner), results.get(default) if default else None
        if not isinstance(timing, Timing):
            return entry
        return replace(
            entry,
            us=_rounded(timing.us),
            noise=round(timing.noise, 4),
            default_us=_rounded(of_default.us) if isinstance(of_default, Timing) else None,
            checked=case.manifest.checked,
            method=METHOD,
        )


def _rounded(us: float) -> float:
    return float(f"{us:.4g}")
