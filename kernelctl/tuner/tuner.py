"""This module runs a job for each problem or range, and writes the winners to the tables."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.workload import Task
from kernelctl.tuner.batch_invariance import restrict_to_one_order
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.job import OUT_OF_TIME, TuneJob
from kernelctl.tuner.max_kernels import choose_shared_configs
from kernelctl.tuner.problem_job import ProblemJob
from kernelctl.tuner.ranges.job import RangeJob
from kernelctl.tuner.regions.job import RegionJob
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.table_update import TableUpdate

# Rewriting a table takes time in proportion to its size. To keep a run of many quick problems linear, results are
# held back until the run has worked this many times as long as the last write took. The journal has them meanwhile.
WORK_PER_WRITE = 20
REFUTED = "the winner then failed verification"


class Tuner:
    """A `Tuner` tunes tasks for one GPU model."""

    def __init__(self, context: TuneContext) -> None:
        self._context, self._each = context, context.backend.each_problem
        self.tables: dict[Manifest, TableUpdate] = {}

    def run(self, tasks: Sequence[Task]) -> list[TuneResult]:
        """Return a result for each task. Bad input is refused before any work starts."""
        context, jobs = self._context, self._jobs(tasks)
        context.progress.begin(sum(job.size() for job in jobs if not job.ended))
        for job in jobs:
            if not job.ended and not context.budget:
                job.start_compiling()
        # Under either option, one problem's choice depends on the others', and no entry stands without them.
        is_joint = bool(context.options.max_kernels) or any(table.batch_invariant for table in self.tables.values())
        if is_joint:
            list(self._each(self._screen, jobs, len(jobs)))
            for table in self.tables.values():
                self._restrict(table, [job for job in jobs if job.table is table and not job.ended])
        results: list[TuneResult] = []
        written, next_write = 0, 0.0
        try:
            for result in self._each(self._finish if is_joint else self._tune, _draining(jobs), len(jobs)):
                results.append(result)
                if not is_joint and (started := time.monotonic()) >= next_write:
                    pending, written = results[written:], len(results)
                    self._write(pending)
                    next_write = time.monotonic() + (time.monotonic() - started) * WORK_PER_WRITE
        except BaseException:
            self._write([] if is_joint else results[written:])
            raise
        self._write(results[written:])
        return results

    def verify_tables(self, manifests: Iterable[Manifest]) -> None:
        """Verify all that these kernels' tables can serve, and drop the rejections that no longer hold."""
        for manifest in manifests:
            earlier, table = self.tables.get(manifest), TableUpdate(self._context, manifest, [])
            if earlier:
                table.findings, table.changed = earlier.findings, earlier.changed
                table.has_new_records = earlier.has_new_records
            self.tables[manifest] = table
            try:
                table.verifier.verify_table()
            finally:
                table.write([])

    def _jobs(self, tasks: Sequence[Task]) -> deque[TuneJob]:
        by_kernel = defaultdict(list)
        for task in tasks:
            by_kernel[task.manifest].append(task)
        self.tables = {manifest: TableUpdate(self._context, manifest, own) for manifest, own in by_kernel.items()}
        kinds = (RegionJob if task.region else RangeJob if task.size_range else ProblemJob for task in tasks)
        return deque(kind(self._context, t, self.tables[t.manifest]) for kind, t in zip(kinds, tasks, strict=True))

    def _tune(self, job: TuneJob, problems_left: int) -> TuneResult:
        self._screen(job, problems_left)
        return self._finish(job, problems_left)

    def _screen(self, job: TuneJob, problems_left: int) -> None:
        if not job.ended and self._context.budget and self._context.budget.is_spent:
            job.ended = _skipped(job, OUT_OF_TIME)
        try:
            if not job.ended:
                job.screen(problems_left)
        except ProblemTooLarge as error:
            job.ended = _skipped(job, f"too large for the card: {error}")

    def _finish(self, job: TuneJob, problems_left: int) -> TuneResult:
        if job.ended:
            return job.ended
        try:
            result = job.finish(problems_left)
        except ProblemTooLarge as error:
            return _skipped(job, f"too large for the card: {error}")
        if result.status != "skipped" or result.faults:
            entries = result.selector.entries if result.selector else result.entries
            job.table.verifier.verify(job.case, entries, job.failures())
        if result.entry and (fault := job.table.verifier.known_faults(job.case).get(result.entry.candidate)):
            results = {**result.results, result.entry.candidate: replace(fault, detail=REFUTED)}
            result = replace(result, status="failed", reason=REFUTED, entry=None, usage={}, results=results)
        for entry in result.entries if self._context.budget else ():
            self._context.warm_start.add(job.task.manifest, entry)
        return result

    def _write(self, results: Sequence[TuneResult]) -> None:
        for manifest, table in self.tables.items():
            table.write([result for result in results if result.case.manifest is manifest])
        for result in results:
            self._context.progress.finished(result)

    def _restrict(self, table: TableUpdate, jobs: list[TuneJob]) -> None:
        """Hold one kernel's jobs to one order of summation, or to a few shared configs, or both."""
        count = self._context.options.max_kernels
        if table.batch_invariant:
            restrict_to_one_order(jobs, table.entries, is_one_for_all=bool(count))
        weighted = list(self._each(lambda job, _: job.weighted_problems(), jobs, len(jobs))) if count else []
        if count and any(weighted):
            chosen = choose_shared_configs([each for own in weighted for each in own], count, self._context.pool)
            kept, rest = list(dict.fromkeys(config for config, _ in chosen)), iter(chosen)
            for job, own in zip(jobs, weighted, strict=True):
                job.keep(kept, list(islice(rest, len(own))))


def _draining(jobs: deque[TuneJob]) -> Iterator[TuneJob]:
    """Yield the jobs and forget them, so that only the configs of the problems under way are held."""
    while jobs:
        yield jobs.popleft()


def _skipped(job: TuneJob, reason: str) -> TuneResult:
    return TuneResult(job.case, "skipped", reason, size_range=job.task.size_range, region=job.task.region)
