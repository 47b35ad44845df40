"""What tuning one problem and tuning a range have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from kernelctl.compiler.job import compiler_for
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError
from kernelctl.files import cache_folder
from kernelctl.measure.fleet import Fleet
from kernelctl.measure.results import METHOD, Timing
from kernelctl.measure.session import Build
from kernelctl.spec.manifest import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space, defaults
from kernelctl.spec.table import Entry
from kernelctl.spec.target import Gpu
from kernelctl.spec.workload import Task
from kernelctl.tune.budget import Budget
from kernelctl.tune.contest import Contest
from kernelctl.tune.explore import SAMPLE, Explorer, Spread, Trial
from kernelctl.tune.field import MAX_EXPLAINED, Subset
from kernelctl.tune.hints import Hints
from kernelctl.tune.journal import Journal, Page
from kernelctl.tune.outcome import Outcome

MAX_EXHAUSTIVE = 1_000_000  # configs of one problem, without a budget
OUT_OF_TIME = "the time ran out before a config was found"

Admits = Callable[[Candidate], bool]


class Progress(Protocol):
    def begin(self, total: int) -> None:
        """How many configs there are, over all the problems."""

    def advance(self, case: Case, best_us: float | None, configs: int = 1) -> None: ...


@dataclass(frozen=True)
class Settings:
    tables: Path
    subset: Subset
    sms: int | None = None
    thorough: bool = False
    budget: Budget | None = None
    other_tables: Sequence[Path] = ()  # read only, for where a search starts
    max_kernels: int | None = None
    batch_invariant: bool = False


@dataclass(frozen=True)
class Workshop:
    """With GPUs and a journal it measures. Without, it estimates."""

    gpu: Gpu
    settings: Settings
    pool: CompilerPool
    progress: Progress
    gear: tuple[Fleet, Journal] | None
    hints: Hints

    @property
    def spread(self) -> Spread:
        return self.gear[0].each_config if self.gear else map

    def contest(self, case: Case) -> Contest | None:
        if self.gear is None:
            return None
        rig, journal = self.gear
        page = Page(journal, case, rig.card, self.pool, rig.deadline)
        return Contest(case, rig, page, self.settings.thorough, cache_folder() / "dumps" if self.pool.debug else None)

    @contextmanager
    def attending(self, case: Case) -> Iterator[None]:
        if self.gear is None:
            yield
            return
        with self.gear[0].attending(case):
            yield

    def field(self, case: Case) -> tuple[Space, dict[Candidate, Plan]]:
        """The case's configs or, if a budget cannot reach them all, a sample of them."""
        space, budget = self.settings.subset.space(case), self.settings.budget
        if not budget and space.size > MAX_EXHAUSTIVE:
            raise InputError(f"{case}: {space.size:,} configs are too many to try them all; give a --budget")
        limit = None if not budget or space.size <= budget.count <= MAX_EXHAUSTIVE else SAMPLE
        return space, dict(space.draw(limit)) or dict(space.draw(MAX_EXPLAINED))

    def search(
        self, case: Case, space: Space, field: dict[Candidate, Plan], first: list[Candidate], trial: Trial, ends: float
    ) -> None:
        """Try every config, or those that the budget's search asks for."""
        if budget := self.settings.budget:
            known = [*first, *self.hints.near(case, space), *defaults(case.manifest, case.gpu.target)]
            Explorer(case, space, field, self.pool, budget, self.spread).run(known, trial, ends)
        else:
            list(self.spread(trial, sorted(field, key=lambda candidate: candidate not in first)))


class Sample(NamedTuple):
    """A problem that has been measured, for --max-kernels to weigh."""

    contest: Contest
    winner: Candidate
    weight: float


class Job(ABC):
    """One task. Its steps come in this order, and those between `survey` and `finish` are optional.

    With several GPUs, several jobs run at once.
    """

    def __init__(self, shop: Workshop, task: Task) -> None:
        """Refuses bad input."""
        self.shop, self.task, self.sms = shop, task, shop.gpu.cap(task.sms or shop.settings.sms)
        self.case = Case.nominal(task.manifest, task.problem, shop.gpu.capped(self.sms))
        self.ended: Outcome | None = None  # if it can go no further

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
    def hold(self, admits: Admits) -> None:
        """Only these may win."""

    @abstractmethod
    def samples(self) -> list[Sample]: ...

    @abstractmethod
    def keep(self, kept: Sequence[Candidate], chosen: Sequence[tuple[Candidate, float]]) -> None:
        """Keep to a cap's configs. `chosen` has the one for each sample, and its slowdown."""

    @abstractmethod
    def finish(self, problems_left: int) -> Outcome: ...

    def _entry(
        self,
        case: Case,
        winner: Candidate,
        build: Build,
        tried: int,
        results: Mapping[Candidate, object],
        default: Candidate | None,
    ) -> Entry:
        """An estimate, unless the winner has a timing among the results."""
        entry = Entry(
            case.problem,
            winner,
            self.shop.gpu,
            self.sms,
            tried=tried,
            cubins=tuple(cubin.hash for cubin in build.cubins),
            launch=build.plan.hash,
            compiler=compiler_for(case.gpu.target),
            partial=not self.shop.settings.subset.is_whole,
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
