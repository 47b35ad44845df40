"""The main job: for each problem or range, find the best configs and merge them into the table."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError
from kernelctl.measure.fleet import Fleet
from kernelctl.measure.ring import TooLarge
from kernelctl.spec.expr import cdiv
from kernelctl.spec.manifest import Manifest
from kernelctl.spec.table import Entry, load_table
from kernelctl.spec.table_folders import table_path
from kernelctl.spec.table_merge import merge_entries
from kernelctl.spec.target import Gpu
from kernelctl.spec.workload import Task
from kernelctl.threads import Made
from kernelctl.tune.cap import cap
from kernelctl.tune.hints import Hints
from kernelctl.tune.invariance import hold_orders
from kernelctl.tune.job import OUT_OF_TIME, Job, Progress, Settings, Workshop
from kernelctl.tune.journal import Journal
from kernelctl.tune.outcome import Outcome
from kernelctl.tune.point import PointJob
from kernelctl.tune.ranges import RangeJob


class Tuner:
    """With GPUs and a journal it measures. Without, it estimates."""

    def __init__(
        self, gpu: Gpu, settings: Settings, pool: CompilerPool, progress: Progress, gear: tuple[Fleet, Journal] | None
    ) -> None:
        self._shop = Workshop(gpu, settings, pool, progress, gear, Hints([settings.tables, *settings.other_tables]))
        self._settings, self._fleet = settings, gear[0] if gear else None
        self._entries: dict[Manifest, list[Entry]] = {}
        self._invariant: set[Manifest] = set()

    def run(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        """Bad input is refused before any work, and each problem's entries are written as soon as they are known."""
        jobs = [self._job(task) for task in tasks]
        self._shop.progress.begin(sum(job.size() for job in jobs if not job.ended))
        for job in jobs:
            if not job.ended and not self._settings.budget:
                job.start_compiling()
        if self._invariant or self._settings.max_kernels:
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
            if outcome.entries and not self._shop.pool.debug:
                path = outcome.table = self._path(manifest)
                outcome.changed = merge_entries(
                    manifest, path, self._shop.gpu, outcome.entries, outcome.batch_invariant
                )
            yield outcome

    def _job(self, task: Task) -> Job:
        if task.manifest not in self._entries:
            self._read_table(task.manifest)
        entries = self._entries[task.manifest]
        return RangeJob(self._shop, task, entries) if task.span else PointJob(self._shop, task, entries)

    def _read_table(self, manifest: Manifest) -> None:
        """A table is batch-invariant or not from its first entry on."""
        path, is_asked = self._path(manifest), self._settings.batch_invariant
        table = load_table(manifest, path, keep_outdated=True) if path.exists() else None
        if is_asked and not manifest.batch_sizes:
            raise InputError(f"--batch-invariant: the manifest of {manifest.name} has no `batch_sizes`")
        if is_asked and table and table.entries and not table.batch_invariant:
            raise InputError(f"{path} was tuned without --batch-invariant; give --tables another folder")
        self._entries[manifest] = [entry for entry in table.entries if not entry.outdated] if table else []
        if is_asked or (table and table.batch_invariant):
            self._invariant.add(manifest)

    def _path(self, manifest: Manifest) -> Path:
        return table_path(self._settings.tables, self._shop.gpu.name, manifest.name)

    def _each(self, step: Callable[[Job, int], Made], jobs: Iterable[Job], count: int = 0) -> Iterator[Made]:
        """The step is also told how many problems each GPU has left."""
        count = count or len(jobs := list(jobs))

        def work(numbered: tuple[int, Job]) -> Made:
            return step(numbered[1], cdiv(count - numbered[0], self._fleet.size if self._fleet else 1))

        return self._fleet.each_problem(work, enumerate(jobs), count) if self._fleet else map(work, enumerate(jobs))

    def _survey(self, job: Job, problems_left: int) -> None:
        if not job.ended and self._settings.budget and self._settings.budget.is_spent:
            job.ended = Outcome(job.case, "skipped", OUT_OF_TIME, span=job.task.span)
        try:
            if not job.ended:
                job.survey(problems_left)
        except TooLarge as error:
            job.ended = _too_large(job, error)

    def _finish(self, job: Job, problems_left: int) -> Outcome:
        try:
            outcome = job.ended or job.finish(problems_left)
        except TooLarge as error:
            return _too_large(job, error)
        for entry in outcome.entries if self._settings.budget else ():
            self._shop.hints.add(job.task.manifest, entry)
        return outcome

    def _survey_and_finish(self, job: Job, problems_left: int) -> Outcome:
        self._survey(job, problems_left)
        return self._finish(job, problems_left)

    def _restrain(self, manifest: Manifest, jobs: list[Job]) -> None:
        count = self._settings.max_kernels
        if manifest in self._invariant:
            hold_orders(jobs, self._entries[manifest], is_one_for_all=bool(count))
        samples = list(self._each(lambda job, _: job.samples(), jobs)) if count else []
        if count and any(samples):
            contests, winners, weights = zip(*(sample for own in samples for sample in own), strict=True)
            chosen = cap(contests, winners, weights, count, self._shop.pool)
            kept, rest = list(dict.fromkeys(config for config, _ in chosen)), iter(chosen)
            for job, own in zip(jobs, samples, strict=True):
                job.keep(kept, list(islice(rest, len(own))))


def _draining(jobs: list[Job]) -> Iterator[Job]:
    """So that only the configs of the problems under way are held."""
    while jobs:
        yield jobs.pop(0)


def _too_large(job: Job, error: TooLarge) -> Outcome:
    return Outcome(job.case, "skipped", f"too large for the card: {error}", span=job.task.span)
