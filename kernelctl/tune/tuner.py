"""The main job: for each problem, find the best config and merge it into the table."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from kernelctl.compiler.job import compiler_for
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError
from kernelctl.files import cache_folder
from kernelctl.measure.fleet import Fleet
from kernelctl.measure.results import METHOD, Fault, Timing
from kernelctl.measure.ring import TooLarge
from kernelctl.measure.session import Build
from kernelctl.spec.expr import cdiv
from kernelctl.spec.manifest import Candidate, Manifest
from kernelctl.spec.plan import Illegal, Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space, defaults
from kernelctl.spec.table import Entry, load_table, merge_entries, table_path
from kernelctl.spec.target import Gpu
from kernelctl.spec.workload import Task
from kernelctl.tune import estimate
from kernelctl.tune.budget import Budget
from kernelctl.tune.cap import cap
from kernelctl.tune.contest import Contest
from kernelctl.tune.explore import SAMPLE, Explorer, Trial
from kernelctl.tune.field import MAX_EXPLAINED, Subset, compiled, default_in, resource_usage
from kernelctl.tune.hints import Hints
from kernelctl.tune.journal import Journal, Page
from kernelctl.tune.outcome import Outcome

MAX_EXHAUSTIVE = 1_000_000  # configs of one problem, without a budget
OUT_OF_TIME = "the time ran out before a config was found"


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
    budget: Budget | None = None
    other_tables: Sequence[Path] = ()  # read only, for where a search starts
    max_kernels: int | None = None


@dataclass(frozen=True)
class _Entrants:
    case: Case
    field: dict[Candidate, Plan]
    incumbent: Entry | None
    sms: int | None
    space: Space | None = None  # under a budget, when `field` may be only a sample of it
    problems_left: int = 1  # for each GPU


class Tuner:
    """With GPUs and a journal it measures. Without, it estimates."""

    def __init__(
        self, gpu: Gpu, settings: Settings, pool: CompilerPool, progress: Progress, gear: tuple[Fleet, Journal] | None
    ) -> None:
        self._gpu, self._settings, self._pool, self._progress, self._gear = gpu, settings, pool, progress, gear
        self._tables: dict[Manifest, dict[tuple[int | str, ...], Entry]] = {}
        self._contests: dict[Case, Contest] = {}  # kept only under --max-kernels
        self._hints = Hints([settings.tables, *settings.other_tables])

    def run(self, tasks: Sequence[Task]) -> Iterator[Outcome]:
        """Bad input is refused before any work, and each problem's entry is written as soon as it is known."""
        tuned = self._tune(tasks)
        if self._settings.max_kernels:
            tuned = self._capped(list(tuned), tasks, self._settings.max_kernels)
        for entrants, outcome in tuned:
            if outcome.entry and not self._pool.debug:
                outcome.table = self._path(entrants.case.manifest)
                outcome.changed = merge_entries(entrants.case.manifest, outcome.table, self._gpu, [outcome.entry])
                if entrants.incumbent and not entrants.incumbent.yields_to(outcome.entry):
                    outcome.reason = "the table keeps its entry, which comes from a fuller tune"
            yield outcome

    def _tune(self, tasks: Sequence[Task]) -> Iterator[tuple[_Entrants, Outcome]]:
        budget = self._settings.budget
        problems = self._in_turn(tasks, budget) if budget else self._at_once(tasks)
        if self._gear:
            return self._gear[0].each_problem(self._tune_one, problems, len(tasks))
        return map(self._tune_one, problems)

    def _tune_one(self, entrants: _Entrants) -> tuple[_Entrants, Outcome]:
        """With several GPUs, several threads are here at once."""
        if entrants.case.is_empty:
            return entrants, Outcome(entrants.case, "skipped", "its outputs are empty, so nothing is ever launched")
        if not entrants.field:
            return entrants, Outcome(entrants.case, "skipped", OUT_OF_TIME)
        outcome = self._measure(entrants, *self._gear) if self._gear else self._estimate(entrants)
        if outcome.entry and self._settings.budget:
            self._hints.add(entrants.case.manifest, outcome.entry)
        return entrants, outcome

    def _capped(
        self, tuned: list[tuple[_Entrants, Outcome]], tasks: Sequence[Task], count: int
    ) -> Iterator[tuple[_Entrants, Outcome]]:
        """Nothing is known, and so nothing is written, until every problem has been measured."""
        for manifest in dict.fromkeys(task.manifest for task in tasks):
            rows = [
                (index, self._contests[outcome.case], outcome.entry.candidate, tasks[index].weight)
                for index, (_, outcome) in enumerate(tuned)
                if outcome.entry and outcome.case.manifest is manifest
            ]
            if rows:
                indices, contests, winners, weights = zip(*rows, strict=True)
                chosen = cap(contests, winners, weights, count, self._pool)
                for index, contest, (config, slowdown) in zip(indices, contests, chosen, strict=True):
                    entrants = tuned[index][0]
                    outcome = self._measured(entrants, contest, config)
                    tuned[index] = entrants, replace(outcome, weight=tasks[index].weight, slowdown=slowdown)
        return iter(tuned)

    def _path(self, manifest: Manifest) -> Path:
        return table_path(self._settings.tables, self._gpu.name, manifest.name)

    def _at_once(self, tasks: Sequence[Task]) -> list[_Entrants]:
        """Every config of every problem starts compiling now."""
        everything = [self._entrants(task) for task in tasks]
        self._progress.begin(sum(len(entrants.field) for entrants in everything))
        for entrants in everything:
            for plan in entrants.field.values():
                self._pool.start(plan)
        return everything

    def _in_turn(self, tasks: Sequence[Task], budget: Budget) -> Iterator[_Entrants]:
        """Only the configs of the problems under way are held. Once the time is spent, the fields are empty."""
        cases = [self._case(task)[0] for task in tasks]
        sizes = [min(budget.count, self._settings.subset.space(case).size) for case in cases if not case.is_empty]
        self._progress.begin(int(sum(sizes)))
        for index, (task, case) in enumerate(zip(tasks, cases, strict=True)):
            entrants = _Entrants(case, {}, None, None) if budget.is_spent else self._entrants(task)
            yield replace(entrants, problems_left=cdiv(len(tasks) - index, self._gear[0].size if self._gear else 1))

    def _case(self, task: Task) -> tuple[Case, int | None]:
        sms = task.sms or self._settings.sms
        sms = sms if sms and sms < self._gpu.sms else None
        case = Case.nominal(task.manifest, task.problem, self._gpu.capped(sms))
        case.check_contract()
        return case, sms

    def _entrants(self, task: Task) -> _Entrants:
        manifest, budget, (case, sms) = task.manifest, self._settings.budget, self._case(task)
        if manifest not in self._tables:
            path = self._path(manifest)
            entries = load_table(manifest, path, keep_outdated=True).entries if path.exists() else ()
            self._tables[manifest] = {entry.key: entry for entry in entries if not entry.outdated}
        incumbent = self._tables[manifest].get((*task.problem.values(), sms or 0))
        if case.is_empty:
            return _Entrants(case, {}, incumbent, sms)
        space = self._settings.subset.space(case)
        if not budget and space.size > MAX_EXHAUSTIVE:
            raise InputError(f"{case}: {space.size:,} configs are too many to try them all; give a --budget")
        limit = None if not budget or space.size <= budget.count <= MAX_EXHAUSTIVE else SAMPLE
        field = dict(space.draw(limit)) or dict(space.draw(MAX_EXPLAINED))
        if incumbent and not incumbent.estimated and self._settings.subset.is_whole:
            try:
                field.setdefault(incumbent.candidate, make_plan(case, incumbent.candidate))
            except Illegal:
                incumbent = None
        return _Entrants(case, field, incumbent, sms, space if budget else None)

    def _try(self, entrants: _Entrants, first: list[Candidate | None], trial: Trial) -> None:
        """Every config, or those that the search asks for."""
        case, field, space, budget = entrants.case, entrants.field, entrants.space, self._settings.budget
        spread = self._gear[0].each_config if self._gear else map
        if budget and space:
            known = [*first, *self._hints.near(case, space), *defaults(case.manifest, case.gpu.target)]
            explorer = Explorer(case, space, field, self._pool, budget, spread)
            explorer.run([c for c in known if c], trial, budget.search_ends(entrants.problems_left))
        else:
            list(spread(trial, sorted(field, key=lambda candidate: candidate not in first)))

    def _measure(self, entrants: _Entrants, rig: Fleet, journal: Journal) -> Outcome:
        case, field = entrants.case, entrants.field
        dumps = cache_folder() / "dumps" if self._pool.debug else None
        contest = Contest(
            case, rig, Page(journal, case, rig.card, self._pool, rig.deadline), self._settings.thorough, dumps
        )
        default = default_in(case, field)
        incumbent = entrants.incumbent.candidate if entrants.incumbent and not entrants.incumbent.estimated else None

        def trial(candidate: Candidate) -> float | None:
            result = contest.screen(candidate, compiled(self._pool, case, field[candidate]))
            self._progress.advance(case, contest.best_us)
            return result.us if isinstance(result, Timing) else None

        try:
            with rig.attending(case):
                self._try(entrants, [incumbent, default], trial)
                winner = contest.decide(default, incumbent, list(field))
        except TooLarge as error:
            return Outcome(case, "skipped", f"too large for the card: {error}")
        if self._settings.max_kernels:
            self._contests[case] = contest
        return self._measured(entrants, contest, winner)

    def _measured(self, entrants: _Entrants, contest: Contest, winner: Candidate | None) -> Outcome:
        default = default_in(entrants.case, entrants.field)
        outcome = self._outcome(entrants, winner, contest.builds, contest.results.keys())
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

        def trial(candidate: Candidate) -> float | None:
            build = compiled(self._pool, case, entrants.field[candidate])
            self._progress.advance(case, None)
            if isinstance(build, Fault):
                faults[candidate] = build
                return None
            builds[candidate] = build
            return max(estimate.rank(case, candidate, build)[-1], 1e-9)

        default = default_in(case, entrants.field)
        self._try(entrants, [default] if entrants.space else [], trial)
        winner = min(builds, key=lambda c: (estimate.rank(case, c, builds[c]), c != default), default=None)
        outcome = self._outcome(entrants, winner, builds, {*builds, *faults})
        outcome.results = faults
        return outcome

    def _outcome(
        self, entrants: _Entrants, winner: Candidate | None, builds: dict[Candidate, Build], tried: Set[Candidate]
    ) -> Outcome:
        """All that is known without timing."""
        notes = {c: found for c, build in builds.items() if (found := resource_usage(build)["notes"])}
        is_cut = not entrants.field.keys() <= tried or bool(
            entrants.space and len(tried) < entrants.space.size > SAMPLE
        )
        if winner is None and not tried:
            return Outcome(entrants.case, "skipped", OUT_OF_TIME)
        if winner is None:
            reason = f"none of the {len(tried)} configs within the budget works" if is_cut else "no config works"
            return Outcome(entrants.case, "failed", reason, notes=notes)
        build = builds[winner]
        entry = Entry(
            entrants.case.problem,
            winner,
            self._gpu,
            entrants.sms,
            tried=len(tried),
            cubins=tuple(cubin.hash for cubin in build.cubins),
            launch=build.plan.hash,
            compiler=compiler_for(self._gpu.target),
            partial=not self._settings.subset.is_whole,
        )
        if is_cut and not _supersedes(entry, entrants.incumbent, tried):
            entry = replace(entry, partial=True)
        return Outcome(entrants.case, "estimated", None, entry, resource_usage(build), notes=notes)


def _supersedes(entry: Entry, incumbent: Entry | None, tried: Set[Candidate]) -> bool:
    """A search that met the winner of a full tune, and beat or refreshed it, stands as high as that tune did."""
    if incumbent is None or incumbent.partial or incumbent.estimated or incumbent.candidate not in tried:
        return False
    return (entry.cubins, entry.launch) != (incumbent.cubins, incumbent.launch)


def _rounded(us: float) -> float:
    return float(f"{us:.4g}")
