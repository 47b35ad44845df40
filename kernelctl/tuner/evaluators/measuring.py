"""This module verifies and times configs on GPUs. It measures only what the journal does not already have."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal

from kernelctl.compiler.pool import CompilerPool
from kernelctl.files import cache_folder
from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.threads import R, T
from kernelctl.tuner.candidates import compiled
from kernelctl.tuner.evaluators.base import Evaluator, Stage
from kernelctl.tuner.evaluators.race import DROP_ABOVE, Race
from kernelctl.tuner.journal import CaseJournal, Journal
from kernelctl.tuner.journal_file import JournalRow, read_kernel_rows
from kernelctl.tuner.verify.checker import Checker
from kernelctl.tuner.verify.gpu_verifier import GpuVerifier
from kernelctl.tuner.verify.verifier import KernelTables, Verifier


class MeasuringEvaluator(Evaluator):
    """A `MeasuringEvaluator` has a runner verify and time each config, and writes each result to the journal."""

    def __init__(
        self,
        case: Case,
        pool: CompilerPool,
        known_faults: Mapping[Candidate, Fault],
        runners: RunnerPool,
        journal: CaseJournal,
        thorough: bool = False,
    ) -> None:
        super().__init__(case, pool, known_faults)
        self._runners, self._journal, self._thorough = runners, journal, thorough
        self._lock = threading.Lock()  # several GPUs may screen at once

    def screen(self, candidate: Candidate, plan: Plan, is_brief: bool = False) -> float | None:
        """Verify and time a config. A brief look stops after the first samples, however good they are."""
        config = compiled(self._pool, self.case, plan)
        if isinstance(config, Fault):
            self.results[candidate] = config
            return None
        self.compiled[candidate] = config
        stored = self._journal.read("screen", {candidate: config})
        if stored:
            result = stored[candidate]
        else:
            cutoff = 0 if is_brief else (self.best_us or math.inf) * DROP_ABOVE
            dump = cache_folder() / "dumps" / f"{config.cubins[0].hash}-{plan.hash}.npz" if self._pool.debug else None
            result = self._runners.screen(self.case, config, cutoff, dump)
            self._journal.write("screen", {candidate: config}, {candidate: result})
        if isinstance(result, Timing):
            result = self._known_faults.get(candidate, result)
        with self._lock:
            self.results[candidate] = result
            self.measured += not stored
            if isinstance(result, Fault):
                return None
            self.best_us = min(self.best_us or math.inf, result.us)
        return result.us

    def recall(self, candidate: Candidate, plan: Plan) -> None:
        config = compiled(self._pool, self.case, plan)
        if not isinstance(config, Fault) and self._journal.read("screen", {candidate: config}):
            self.screen(candidate, plan)

    def compare(self, configs: Sequence[Candidate], stage: Stage) -> dict[Candidate, float]:
        if not configs:
            return {}
        each = {candidate: self.compiled[candidate] for candidate in configs}
        results = self._journal.read(stage.name, each)
        if results is None:
            results = self._runners.compare(self.case, each, stage.rounds, stage.sampling)
            self._journal.write(stage.name, each, results)
        self.results |= results
        return _times(results)

    def winner(
        self, default: Candidate | None, incumbent: Candidate | None, order: list[Candidate]
    ) -> Candidate | None:
        return Race(self, self._thorough).decide(default, incumbent, order)

    def all_times(self) -> dict[Candidate, float]:
        return _times(self.results)


class MeasuringBackend:
    """A `MeasuringBackend` has the GPUs of one model, and the journal."""

    status: Literal["measured", "estimated"] = "measured"

    def __init__(self, runners: RunnerPool, journal: Journal, pool: CompilerPool, thorough: bool = False) -> None:
        self._runners, self._journal, self._pool, self._thorough = runners, journal, pool, thorough

    def evaluator(self, case: Case, known_faults: Mapping[Candidate, Fault]) -> Evaluator:
        journal = CaseJournal(self._journal, case, self._runners.card, self._pool, self._runners.deadline)
        return MeasuringEvaluator(case, self._pool, known_faults, self._runners, journal, self._thorough)

    def verifier(self, tables: KernelTables) -> Verifier:
        if self._pool.debug:  # no table is written, so nothing will be served
            return Verifier(tables)
        return GpuVerifier(tables, Checker(self._runners, self._journal, self._pool), self._journal.fresh)

    def journaled(self, kernel: str) -> Iterable[JournalRow]:
        rows = [] if self._journal.fresh else read_kernel_rows(kernel)
        return (row for row in rows if row.gpu == self._runners.card.gpu.name)

    def each_problem(self, work: Callable[[T, int], R], problems: Iterable[T], count: int) -> Iterator[R]:
        return self._runners.each_problem(work, problems, count)

    def each_config(self, work: Callable[[T], R], configs: Iterable[T]) -> Iterator[R]:
        return self._runners.each_config(work, configs)

    def reserving(self, case: Case) -> AbstractContextManager[None]:
        return self._runners.reserving(case)


def _times(results: Mapping[Candidate, Result]) -> dict[Candidate, float]:
    return {config: result.us for config, result in results.items() if isinstance(result, Timing)}
