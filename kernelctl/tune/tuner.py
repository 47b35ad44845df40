"""The main job: for each problem, find the best config and merge it into the table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from kernelctl.compiler import toolkit
from kernelctl.compiler.pool import CompilerPool
from kernelctl.files import cache_folder
from kernelctl.measure.results import METHOD, Fault, Timing
from kernelctl.measure.rig import Rig
from kernelctl.measure.ring import TooLarge
from kernelctl.measure.session import Build
from kernelctl.spec.manifest import Candidate, Manifest
from kernelctl.spec.plan import Illegal, Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.table import Entry, load_table, merge_entries, table_path
from kernelctl.spec.target import Gpu
from kernelctl.spec.workload import Task
from kernelctl.tune import estimate
from kernelctl.tune.contest import Contest
from kernelctl.tune.field import Subset, compiled, default_in, resource_usage
from kernelctl.tune.journal import Journal, Page
from kernelctl.tune.outcome import Outcome


class Progress(Protocol):
    def begin(self, total: int) -> None:
        """How many configs there are, over all the problems."""

    def advance(self, case: Case, best_us: float | None) -> None: ...


@dataclass(frozen=True)
class Settings:
    tables: Path
    subset: Subset
    sms: int | None = None
    thorough: bool = False


@dataclass(frozen=True)
class _Entrants:
    case: Case
    field: dict[Candidate, Plan]
    incumbent: Entry | None
    sms: int | None


class Tuner:
    """With a rig and a journal it measures. Without, it estimates."""

    def __init__(
        self, gpu: Gpu, settings: Settings, pool: CompilerPool, progress: Progress, gear: tuple[Rig, Journal] | None
    ) -> None:
        self._gpu, self._settings, self._pool, self._progress, self._gear = gpu, settings, pool, progress, gear
        self._tables: dict[Manifest, dict[tuple[int | str, ...], Entry]] = {}

    def run(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        """Bad input is refused before any work, and each problem's entry is written as soon as it is known."""
        everything = [self._entrants(task) for task in tasks]
        self._progress.begin(sum(len(entrants.field) for entrants in everything))
        for entrants in everything:
            for plan in entrants.field.values():
                self._pool.start(plan)
        for entrants in everything:
            if entrants.case.is_empty:
                yield Outcome(entrants.case, "skipped", "its outputs are empty, so nothing is ever launched")
                continue
            outcome = self._measure(entrants, *self._gear) if self._gear else self._estimate(entrants)
            if outcome.entry and not self._pool.debug:
                outcome.table = self._path(entrants.case.manifest)
                outcome.changed = merge_entries(entrants.case.manifest, outcome.table, self._gpu, [outcome.entry])
                if entrants.incumbent and not entrants.incumbent.yields_to(outcome.entry):
                    outcome.reason = "the table keeps its entry, which comes from a fuller tune"
            yield outcome

    def _path(self, manifest: Manifest) -> Path:
        return table_path(self._settings.tables, self._gpu.name, manifest.name)

    def _entrants(self, task: Task) -> _Entrants:
        manifest, sms = task.manifest, task.sms or self._settings.sms
        sms = sms if sms and sms < self._gpu.sms else None
        case = Case.nominal(manifest, task.problem, self._gpu.capped(sms))
        case.check_contract()
        if manifest not in self._tables:
            path = self._path(manifest)
            entries = load_table(manifest, path, keep_outdated=True).entries if path.exists() else ()
            self._tables[manifest] = {entry.key: entry for entry in entries if not entry.outdated}
        incumbent = self._tables[manifest].get((*task.problem.values(), sms or 0))
        field = {} if case.is_empty else self._settings.subset.field(case)
        if field and incumbent and not incumbent.estimated and self._settings.subset.is_whole:
            try:
                field.setdefault(incumbent.candidate, make_plan(case, incumbent.candidate))
            except Illegal:
                incumbent = None
        return _Entrants(case, field, incumbent, sms)

    def _measure(self, entrants: _Entrants, rig: Rig, journal: Journal) -> Outcome:
        case, field = entrants.case, entrants.field
        dumps = cache_folder() / "dumps" if self._pool.debug else None
        contest = Contest(
            case, rig, Page(journal, case, rig.card, self._pool, rig.deadline), self._settings.thorough, dumps
        )
        default = default_in(case, field)
        incumbent = entrants.incumbent.candidate if entrants.incumbent and not entrants.incumbent.estimated else None
        try:
            for candidate in sorted(field, key=lambda candidate: candidate not in (default, incumbent)):
                contest.screen(candidate, compiled(self._pool, case, field[candidate]))
                self._progress.advance(case, contest.best_us)
            winner = contest.decide(default, incumbent, list(field))
        except TooLarge as error:
            return Outcome(case, "skipped", f"too large for the card: {error}")
        outcome = self._outcome(entrants, winner, contest.builds)
        outcome.results, outcome.measured = contest.results, contest.measured
        if winner and outcome.entry:
            timing, of_default = contest.timing(winner), contest.results.get(default) if default else None
            outcome.status = "measured"
            outcome.usage = {**outcome.usage, "occupancy": timing.occupancy, "resident_clusters": timing.clusters}
            outcome.entry = replace(
                outcome.entry,
                us=_rounded(timing.us),
                noise=round(timing.noise, 4),
                default_us=_rounded(of_default.us) if isinstance(of_default, Timing) else None,
                checked="reference",
                method=METHOD,
            )
        return outcome

    def _estimate(self, entrants: _Entrants) -> Outcome:
        case = entrants.case
        builds: dict[Candidate, Build] = {}
        faults: dict[Candidate, Fault] = {}
        for candidate, plan in entrants.field.items():
            if isinstance(build := compiled(self._pool, case, plan), Fault):
                faults[candidate] = build
            else:
                builds[candidate] = build
            self._progress.advance(case, None)
        default = default_in(case, entrants.field)
        winner = min(builds, key=lambda c: (estimate.rank(case, c, builds[c]), c != default), default=None)
        outcome = self._outcome(entrants, winner, builds)
        outcome.results = faults
        return outcome

    def _outcome(self, entrants: _Entrants, winner: Candidate | None, builds: dict[Candidate, Build]) -> Outcome:
        """All that is known without timing."""
        notes = {c: found for c, build in builds.items() if (found := resource_usage(build)["notes"])}
        if winner is None:
            return Outcome(entrants.case, "failed", "no config works", notes=notes)
        build = builds[winner]
        entry = Entry(
            entrants.case.problem,
            winner,
            self._gpu,
            entrants.sms,
            tried=len(entrants.field),
            cubins=tuple(cubin.hash for cubin in build.cubins),
            launch=build.plan.hash,
            compiler=toolkit.version(),
            partial=not self._settings.subset.is_whole,
        )
        return Outcome(entrants.case, "estimated", None, entry, resource_usage(build), notes=notes)


def _rounded(us: float) -> float:
    return float(f"{us:.4g}")
