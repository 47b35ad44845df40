"""This module defines what the jobs ask of an evaluator, whether it measures or estimates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.measure.worker.timer import FINAL, SEMIFINAL, SamplingPlan
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.threads import R, T
from kernelctl.tuner.candidates import resource_usage
from kernelctl.tuner.journal_file import JournalRow
from kernelctl.tuner.verify.verifier import KernelTables, Verifier

ConfigFilter = Callable[[Candidate], bool]


class Stage(NamedTuple):
    """A `Stage` is one way to time several configs in turn. The journal stores its name."""

    name: str
    rounds: int
    sampling: SamplingPlan


SHORT_COMPARISON = Stage("sprint", 2, SEMIFINAL)
FULL_COMPARISON = Stage("duel", 3, FINAL)


class Evaluator(ABC):
    """An `Evaluator` gives configs their times at one case, and remembers what each came to."""

    def __init__(self, case: Case, pool: CompilerPool, known_faults: Mapping[Candidate, Fault]) -> None:
        """Start with no results. Those in `known_faults` were found wrong earlier, so they fail even if they pass."""
        self.case, self._pool, self._known_faults = case, pool, known_faults
        self.compiled: dict[Candidate, CompiledConfig] = {}
        self.results: dict[Candidate, Result] = {}  # from the last stage that each config reached
        self.measured = 0  # configs that ran, because the journal did not have them
        self.best_us: float | None = None
        self._excluded: set[Candidate] = set()

    @abstractmethod
    def screen(self, candidate: Candidate, plan: Plan, is_brief: bool = False) -> float | None:
        """Compile a config and take a first look at it. Return its time, or None if it fails."""

    @abstractmethod
    def compare(self, configs: Sequence[Candidate], stage: Stage) -> dict[Candidate, float]:
        """Evaluate screened configs again, side by side. Return the times of those that still work."""

    @abstractmethod
    def winner(
        self, default: Candidate | None, incumbent: Candidate | None, order: list[Candidate]
    ) -> Candidate | None:
        """Return the best of the screened configs, or None if none works. `order` breaks ties."""

    @abstractmethod
    def all_times(self) -> dict[Candidate, float]:
        """Return the time of each config that works, even if it is excluded from winning."""

    def recall(self, candidate: Candidate, plan: Plan) -> None:
        """Take a config's result from the journal, if that has one which still holds. This measures nothing."""
        return

    @property
    def tried(self) -> set[Candidate]:
        return {*self.compiled, *self.results}

    def times(self) -> dict[Candidate, float]:
        """Return the time of each config that works and may win."""
        return {config: us for config, us in self.all_times().items() if config not in self._excluded}

    def ranking(self) -> list[Candidate]:
        """Return the configs that work and may win, the fastest first."""
        return fastest_first(self.times())

    def timing(self, candidate: Candidate | None) -> Timing | None:
        """Return a config's samples, if it was measured and works."""
        result = self.results.get(candidate) if candidate else None
        return result if isinstance(result, Timing) else None

    def faults(self) -> dict[Candidate, Fault]:
        return {config: result for config, result in self.results.items() if isinstance(result, Fault)}

    def notes(self) -> dict[Candidate, list[str]]:
        """Return the compiler's notes on each config that has any."""
        return {config: found for config, each in self.compiled.items() if (found := resource_usage(each)["notes"])}

    def restrict(self, admits: ConfigFilter) -> None:
        """Exclude from winning each config so far that `admits` refuses."""
        self._excluded |= {config for config in self.times() if not admits(config)}

    def cost_of_restriction(self, winner: Candidate) -> float | None:
        """Return the slowdown that `restrict` costs (at least 1), by timing the winner with the best excluded config.

        Return None if the winner fails then.
        """
        for rival in fastest_first(times := self.all_times()):
            if rival in self._excluded and times[rival] < times[winner]:
                pair = self.compare([winner, rival], FULL_COMPARISON)
                if winner not in pair:
                    return None
                if rival in pair:
                    return max(pair[winner] / pair[rival], 1)
        return 1


class Backend(Protocol):
    """A `Backend` is where a run's times come from. It makes the evaluators, and spreads their work over GPUs."""

    status: Literal["measured", "estimated"]

    def evaluator(self, case: Case, known_faults: Mapping[Candidate, Fault]) -> Evaluator: ...

    def verifier(self, tables: KernelTables) -> Verifier: ...

    def journaled(self, kernel: str) -> Iterable[JournalRow]:
        """Return what earlier runs measured of a kernel on this model of GPU."""

    def each_problem(self, work: Callable[[T, int], R], problems: Iterable[T], count: int) -> Iterator[R]:
        """Map over problems, with one under way for each GPU. `work` is also told how many each GPU has left."""

    def each_config(self, work: Callable[[T], R], configs: Iterable[T]) -> Iterator[R]:
        """Map over one problem's configs, on that problem's share of the GPUs."""

    def reserving(self, case: Case) -> AbstractContextManager[None]:
        """Return a context in which a GPU that has the case's inputs is given no other case."""


def fastest_first(times: Mapping[Candidate, float]) -> list[Candidate]:
    return sorted(times, key=lambda config: (times[config], str(config)))
