"""The main job: for each problem or range, find the best configs and merge them into the table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.spec.expr.tree import cdiv
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.tables.folders import table_path
from kernelctl.spec.tables.merge import merge_entries
from kernelctl.spec.tables.table import Entry, load_table
from kernelctl.spec.target import GpuModel
from kernelctl.spec.workload import Task
from kernelctl.threads import R
from kernelctl.tuner.batch_invariance import hold_orders
from kernelctl.tuner.job import OUT_OF_TIME, Progress, TuneContext, TuneJob, TuneOptions
from kernelctl.tuner.journal import Journal
from kernelctl.tuner.max_kernels import choose_shared_configs
from kernelctl.tuner.problem_job import ProblemJob
from kernelctl.tuner.ranges.job import RangeJob
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.search.warm_start import WarmStart


class Tuner:
    """With GPUs and a journal it measures. Without, it estimates."""

    def __init__(
        self,
        gpu: GpuModel,
        options: TuneOptions,
        pool: CompilerPool,
        progress: Progress,
        gear: tuple[RunnerPool, Journal] | None,
    ) -> None:
        self._context = TuneContext(
            gpu, options, pool, progress, gear, WarmStart([options.tables, *options.other_tables])
        )
        self._options, self._runner_pool = options, gear[0] if gear else None
        self._entries: dict[Manifest, list[Entry]] = {}
        self._invariant: set[Manifest] = set()

    def run(self, tasks: Sequence[Task]) -> Iterator[TuneResult]:
        """Bad input is refused before any work, and each problem's entries are written as soon as they are known."""
        jobs = [self._job(task) for task in tasks]
        self._context.progress.begin(sum(job.size() for job in jobs if not job.ended))
        for job in jobs:
            if not job.ended and not self._options.budget:
                job.start_compiling()
        if self._invariant or self._options.max_kernels:
            # What suits one problem then depends on the others.
            list(self._each(self._survey, jobs))
            for manifest in self._entries:
                self._restrain(manifest, [job for job in jobs if job.task.manifest is manifest and not job.ended])
            outcomes = self._each(self._finish, _draining(jobs), len(jobs))
        else:
            outcomes = self._each(self._survey_and_finish, _draining(jobs), len(jobs))
        for outcome in outcomes:
            manifest = outcome.case.manifest
            outcome.batch_invariant = manifest in self._invariant
            if outcome.entries and not self._context.pool.debug:
                path = outcome.table = self._path(manifest)
                outcome.changed = merge_entries(
                    manifest, path, self._context.gpu, outcome.entries, outcome.batch_invariant
                )
            yield outcome

    def _job(self, task: Task) -> TuneJob:
        if task.manifest not in self._entries:
            self._read_table(task.manifest)
        entries = self._entries[task.manifest]
        return RangeJob(self._context, task, entries) if task.span else ProblemJob(self._context, task, entries)

    def _read_table(self, manifest: Manifest) -> None:
        """A table is batch-invariant or not from its first entry on."""
        path, is_asked = self._path(manifest), self._options.batch_invariant
        table = load_table(manifest, path, keep_outdated=True) if path.exists() else None
        if is_asked and not manifest.batch_sizes:
            raise InputError(f"--batch-invariant: the manifest of {manifest.name} has no `batch_sizes`")
        if is_asked and table and table.entries and not table.batch_invariant:
            raise InputError(f"{path} was tuned without --batch-invariant; give --tables another folder")
        self._entries[manifest] = [entry for entry in table.entries if not entry.outdated] if table else []
        if is_asked or (table and table.batch_invariant):
            self._invariant.add(manifest)

    def _path(self, manifest: Manifest) -> Path:
        return table_path(self._options.tables, self._context.gpu.name, manifest.name)

    def _each(self, step: Callable[[TuneJob, int], R], jobs: Iterable[TuneJob], count: int = 0) -> Iterator[R]:
        """The step is also told how many problems each GPU has left."""
        count = count or len(jobs := list(jobs))

        def work(numbered: tuple[int, TuneJob]) -> R:
            return step(numbered[1], cdiv(count - numbered[0], self._runner_pool.size if self._runner_pool else 1))

        return (
            self._runner_pool.each_problem(work, enumerate(jobs), count)
            if self._runner_pool
            else map(work, enumerate(jobs))
        )

    def _survey(self, job: TuneJob, problems_left: int) -> None:
        if not job.ended and self._options.budget and self._options.budget.is_spent:
            job.ended = TuneResult(job.case, "skipped", OUT_OF_TIME, span=job.task.span)
        try:
            if not job.ended:
                job.survey(problems_left)
        except ProblemTooLarge as error:
            job.ended = _too_large(job, error)

    def _finish(self, job: TuneJob, problems_left: int) -> TuneResult:
        try:
            outcome = job.ended or job.finish(problems_left)
        except ProblemTooLarge as error:
            return _too_large(job, error)
        for entry in outcome.entries if self._options.budget else ():
            self._context.warm_start.add(job.task.manifest, entry)
        return outcome

    def _survey_and_finish(self, job: TuneJob, problems_left: int) -> TuneResult:
        self._survey(job, problems_left)
        return self._finish(job, problems_left)

    def _restrain(self, manifest: Manifest, jobs: list[TuneJob]) -> None:
        count = self._options.max_kernels
        if manifest in self._invariant:
            hold_orders(jobs, self._entries[manifest], is_one_for_all=bool(count))
        samples = list(self._each(lambda job, _: job.samples(), jobs)) if count else []
        if count and any(samples):
            races, winners, weights = zip(*(sample for own in samples for sample in own), strict=True)
            chosen = choose_shared_configs(races, winners, weights, count, self._context.pool)
            kept, rest = list(dict.fromkeys(config for config, _ in chosen)), iter(chosen)
            for job, own in zip(jobs, samples, strict=True):
                job.keep(kept, list(islice(rest, len(own))))


def _draining(jobs: list[TuneJob]) -> Iterator[TuneJob]:
    """So that only the configs of the problems under way are held."""
    while jobs:
        yield jobs.pop(0)


def _too_large(job: TuneJob, error: ProblemTooLarge) -> TuneResult:
    return TuneResult(job.case, "skipped", f"too large for the card: {error}", span=job.task.span)
