"""This module ranks compiled configs by the cost model, with no GPU."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Literal

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.results import Fault
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.threads import R, T
from kernelctl.tuner.candidates import compiled
from kernelctl.tuner.cost import estimate
from kernelctl.tuner.evaluators.base import Evaluator, Stage
from kernelctl.tuner.journal_file import JournalRow
from kernelctl.tuner.verify.verifier import KernelTables, Verifier


class EstimatingEvaluator(Evaluator):
    """An `EstimatingEvaluator` gives each config that compiles a score, which stands in for its time."""

    def __init__(self, case: Case, pool: CompilerPool, known_faults: Mapping[Candidate, Fault]) -> None:
        super().__init__(case, pool, known_faults)
        self._scores: dict[Candidate, float] = {}

    def screen(self, candidate: Candidate, plan: Plan, is_brief: bool = False) -> float | None:
        config = self._known_faults.get(candidate) or compiled(self._pool, self.case, plan)
        if isinstance(config, Fault):
            self.results[candidate] = config
            return None
        self.compiled[candidate] = config
        return self._scores.setdefault(candidate, estimate.score(self.case, candidate, config))

    def compare(self, configs: Sequence[Candidate], stage: Stage) -> dict[Candidate, float]:
        return {config: self._scores[config] for config in configs}

    def winner(
        self, default: Candidate | None, incumbent: Candidate | None, order: list[Candidate]
    ) -> Candidate | None:
        scores = self.times()
        return min(scores, key=lambda config: (scores[config], config != default), default=None)

    def all_times(self) -> dict[Candidate, float]:
        return dict(self._scores)


class EstimatingBackend:
    """An `EstimatingBackend` works on one problem and one config at a time, and runs nothing."""

    status: Literal["measured", "estimated"] = "estimated"

    def __init__(self, pool: CompilerPool) -> None:
        self._pool = pool

    def evaluator(self, case: Case, known_faults: Mapping[Candidate, Fault]) -> Evaluator:
        return EstimatingEvaluator(case, self._pool, known_faults)

    def verifier(self, tables: KernelTables) -> Verifier:
        return Verifier(tables)

    def journaled(self, kernel: str) -> Iterable[JournalRow]:
        return ()

    def each_problem(self, work: Callable[[T, int], R], problems: Iterable[T], count: int) -> Iterator[R]:
        return map(work, problems, range(count, 0, -1))

    def each_config(self, work: Callable[[T], R], configs: Iterable[T]) -> Iterator[R]:
        return map(work, configs)

    def reserving(self, case: Case) -> nullcontext[None]:
        return nullcontext()
