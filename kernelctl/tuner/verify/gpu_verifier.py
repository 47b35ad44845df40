"""This module verifies winners and fallbacks at ragged sizes on a GPU."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from kernelctl.measure.results import Fault
from kernelctl.runtime.kernel_store import MAX_FAILED_BUILDS
from kernelctl.runtime.select.defaults import Fallbacks
from kernelctl.runtime.select.rejections import Rejections
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.manifest.model import Candidate, Problem, describe
from kernelctl.spec.padding import padded_axes
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import resized
from kernelctl.spec.workload import Task
from kernelctl.tuner.verify import ragged_sizes
from kernelctl.tuner.verify.checker import Checker, Trial, case_key
from kernelctl.tuner.verify.legal_cases import ODD_PADDING, Box, can_judge_padding, can_run, padded_cases
from kernelctl.tuner.verify.rejection_log import RejectionLog, is_wrong, wrong_results
from kernelctl.tuner.verify.requirement import suggest_requirement
from kernelctl.tuner.verify.row_bits import RowBits
from kernelctl.tuner.verify.verifier import Failure, Findings, KernelTables, Verifier, fault_of

MAX_KNOWN_FAILURES = 3  # problems where one of a variant's configs failed, at which its others are verified too


@dataclass
class _Group:
    """A `_Group` is what is known of the problems that have one set of compile-time choices."""

    start: Case  # one of them
    box: Box  # the sizes that their entries may serve
    has_grown: bool  # this run's problems widen the box
    unverified: list[Entry]  # the table's old entries
    served: dict[Candidate, Entry]  # one entry for each config that has any
    fallbacks: list[Candidate] = field(default_factory=list)
    settled_at: tuple[int, int] | None = None  # how many rejections and served configs the fallbacks were verified with
    unrecorded: dict[Candidate, bool] = field(default_factory=dict)  # those just checked, and whether as fallbacks
    never_run: set[Candidate] = field(default_factory=set)  # the fallbacks for which no legal case was found
    done: set[tuple[Any, ...]] = field(default_factory=set)

    def is_new(self, *what: object) -> bool:
        """Return True the first time that it is given these arguments."""
        is_new = what not in self.done
        self.done.add(what)
        return is_new


class GpuVerifier(Verifier):
    """A `GpuVerifier` checks all that a table's new entries will cause lookup to serve. Threads may share it."""

    def __init__(self, tables: KernelTables, checker: Checker, fresh: bool) -> None:
        super().__init__(tables)
        self._checker, self._fresh = checker, fresh
        self._log, self._row_bits = RejectionLog(tables, checker), RowBits(checker)
        self._lock = threading.RLock()
        self._groups: dict[tuple[Any, ...], _Group] = {}
        self._advised: set[str] = set()

    def known_faults(self, case: Case, axis: str | None = None) -> Mapping[Candidate, Fault]:
        names = [name for name in self._manifest.lookup_sizes if name != axis]
        with self._lock:
            self._group(case)
            return {
                each.candidate: fault_of(each)
                for each in self._log.of(case.problem)
                if each.padding or all(each.problem[name] == case.problem[name] for name in names)
            }

    def rejected_configs(self, case: Case) -> Mapping[Candidate, Fault]:
        with self._lock:
            self._group(case)
            return {rejection.candidate: fault_of(rejection) for rejection in self._log.of(case.problem)}

    def verify_selector(
        self, case: Case, entries: Sequence[Entry], failures: Sequence[Failure]
    ) -> dict[Candidate, Fault]:
        self.verify(case, entries, failures)
        rejected = {each.candidate: each for each in self._log.of(case.problem)}
        found = (rejected[entry.candidate] for entry in entries if entry.candidate in rejected)
        return {each.candidate: replace(fault_of(each), detail=str(each)) for each in found}

    def verify_range(self, entries: Sequence[Entry]) -> dict[Candidate, Fault]:
        faults: dict[Candidate, Fault] = {}
        with self._lock:
            self._verify_entries(entries)
            # A config that has passed with every size ragged needs no more checks along the range.
            for entry in entries:
                if entry.size_range and self._log.has(entry.problem, config := entry.candidate):
                    axis, case = entry.size_range.axis, entry.case(self._manifest)
                    if known := self.known_faults(case, axis).get(config):
                        faults[config] = known
                    first, last = entry.bounds(axis)
                    sizes = (first + 1, (first + last) // 2, last)
                    trials = [
                        (ragged_sizes.ragged(case, config, {axis: n}, {axis: (first, last)}), config) for n in sizes
                    ]
                    for failure in wrong_results(self._checker, trials)[:1]:
                        self._log.add(failure, always=True)
                        place = f"at {axis}={failure.case.problem[axis]}"
                        faults[config] = replace(failure.fault, detail=f"{place}: {failure.fault.detail}")
        return faults

    def verify(self, case: Case, entries: Sequence[Entry], failures: Sequence[Failure]) -> None:
        with self._lock:
            group = self._group(case)
            for failure in filter(is_wrong, failures):
                self._log.add(failure)
            self._verify_entries(entries)
            self._settle(group)
            for entry in entries if self._tables.batch_invariant else ():
                self._compare_bits(group, entry)

    def verify_table(self) -> None:
        own = self._tables.own
        entries = [entry for entry in own.all_entries if not entry.estimated and not entry.outdated]
        with self._lock:
            for problem in (*(entry.problem for entry in entries), *(each.problem for each in own.rejected)):
                group = self._group(Case.nominal(self._manifest, problem, self._tables.gpu))
                self._verify_old(group, lambda _: True)
                self._settle(group)
            for entry in entries if self._tables.batch_invariant else ():
                self._compare_bits(self._group(entry.case(self._manifest)), entry)

    def take_findings(self) -> Findings:
        with self._lock:
            findings, self._log.findings = self._log.findings, Findings()
        return findings

    def _group(self, case: Case) -> _Group:
        """Return the case's group. The first time, drop its old rejections that no longer hold."""
        key = self._manifest.choices_key(case.problem)
        if key not in self._groups:
            group = self._groups[key] = self._new_group(case)
            if cleared := {
                each.candidate for each in self._log.of(case.problem) if self._log.recheck(each, self._fresh)
            }:
                self._verify_old(group, cleared.__contains__)
                self._settle(group)
        return self._groups[key]

    def _new_group(self, case: Case) -> _Group:
        tables, key = self._tables, self._manifest.choices_key(case.problem)

        def alike(rows: Iterable[Any]) -> list[Any]:
            return [row for row in rows if self._manifest.choices_key(row.problem) == key]

        stored = alike(entry for entries in self._log.stored_entries.values() for entry in entries)
        own = [entry for entry in alike(tables.own.all_entries) if not entry.estimated and not entry.outdated]
        old = [problem for entry in stored if entry.gpu.name == tables.gpu.name for problem in self._ends(entry)]
        models = alike(model for table in (tables.own, *tables.others) for model in table.models)
        old += [problem for model in models if model.gpu.name == tables.gpu.name for problem in self._ends(model)]
        new = [problem for task in alike(tables.tasks) for problem in self._ends(task)]
        box = ragged_sizes.served_box(self._manifest, [*old, *new] or [case.problem])
        has_grown = bool(old) and box != ragged_sizes.served_box(self._manifest, old)
        return _Group(case, box, has_grown, own, {entry.candidate: entry for entry in stored})

    def _verify_old(self, group: _Group, wanted: Callable[[Candidate], bool]) -> None:
        entries = [entry for entry in group.unverified if wanted(entry.candidate)]
        group.unverified = [entry for entry in group.unverified if not wanted(entry.candidate)]
        self._verify_entries(entries)

    def _verify_entries(self, entries: Iterable[Entry], edges_only: bool = False) -> None:
        """Verify each config near the problems that it has won, and at the edges of what it may serve."""
        trials: list[Trial] = []
        won: list[Trial] = []
        for entry in entries:
            config, own = entry.candidate, entry.case(self._manifest)
            group = self._group(own)
            group.served.setdefault(config, entry)
            if not can_run(own, config):
                continue
            won.append((own, config))
            if self._log.has(entry.problem, config):
                continue
            if not edges_only:
                group.unrecorded.setdefault(config, False)
            cases: list[Case] = []
            for problem in () if edges_only else (entry.problem, *self._ends(entry)):
                magnitudes = [int(problem[name]).bit_length() for name in group.box]
                case = Case.nominal(self._manifest, problem, own.gpu)
                if group.is_new(config, entry.sms, *magnitudes) and can_run(case, config):
                    cases += ragged_sizes.near_winner(case, config, group.box)
            if group.is_new(config, "edges"):
                cases += ragged_sizes.at_edges(own, config, group.box, cases)
            trials += [(case, config) for case in cases]
        self._run(trials, won)

    def _settle(self, group: _Group) -> None:
        """Verify the group's fallbacks, and the configs that its rejections put in doubt, until no more fail."""
        if group.has_grown:
            group.has_grown = False
            self._verify_entries(group.unverified, edges_only=True)
        while group.settled_at != (state := (self._log.additions, len(group.served))):
            group.settled_at = state
            suspect = {each.candidate.variant for each in self._log.of(group.start.problem)}
            if self._log.additions:
                self._verify_old(group, lambda config: config.variant in suspect)  # noqa: B023
            group.fallbacks = list(dict.fromkeys(self._fallbacks(group)))
            trials = [t for c in group.fallbacks if group.is_new(c, "fallback") for t in self._far_trials(group, c)]
            for config in dict.fromkeys([*group.fallbacks, *group.served]) if self._log.additions else ():
                trials += islice(self._where_others_failed(group, config), MAX_KNOWN_FAILURES)
            won = [
                (group.served[c].case(self._manifest), c)
                for c in dict.fromkeys(c for _, c in trials)
                if c in group.served
            ]
            self._run(trials, [trial for trial in won if can_run(*trial)])
        self._record(group)

    def _record(self, group: _Group) -> None:
        """Add to the findings the configs that have just passed, and the fallbacks of variants that never ran."""
        for config, is_fallback in group.unrecorded.items():
            record = self._checker.record(group.start, config, is_fallback)
            if record and not self._log.has(record.choices, config):
                self._log.findings.verified.append(record)
        have_run = {config.variant for config in (*group.fallbacks, *group.served) if config not in group.never_run}
        self._log.findings.unchecked += [
            c for c in group.unrecorded if c in group.never_run and c.variant not in have_run
        ]
        group.unrecorded.clear()

    def _fallbacks(self, group: _Group) -> Iterator[Candidate]:
        """Yield the configs that lookup may give to the sizes that have no neighbour."""
        tables, manifest, problem = self._tables, self._manifest, group.start.problem
        own = replace(tables.own, entries=(*group.served.values(),), rejected=self._log.all(), models=())
        rejections = Rejections(manifest, [own, *(replace(table, entries=(), models=()) for table in tables.others)])
        fallbacks = Fallbacks(manifest, rejections, tables.batch_invariant)
        usual = Fallbacks(manifest, Rejections(manifest, []), tables.batch_invariant)
        needed = list(fallbacks.needed(problem, tables.gpu))
        yield from needed
        if any(table.rejected for table in tables.others):  # this table may be read without those
            yield from Fallbacks(manifest, Rejections(manifest, [own]), tables.batch_invariant).needed(
                problem, tables.gpu
            )
        if rejections and needed != list(usual.needed(problem, tables.gpu)):
            # Which of the measured configs steps in can change with each new entry.
            yield from (config for config in group.served if not self._log.has(problem, config))
        elif not all(self._builds(group, config) for config in needed):
            spares = islice(fallbacks.spares(problem, tables.gpu), MAX_FAILED_BUILDS)
            yield from islice((c for c in spares if c not in needed and self._builds(group, c)), 1)

    def _builds(self, group: _Group, config: Candidate) -> bool:
        start = ragged_sizes.legal_case([group.start], config, group.box)
        return start is None or self._checker.compiled(start, config) is not None

    def _far_trials(self, group: _Group, config: Candidate) -> list[Trial]:
        group.unrecorded[config] = True
        own = [group.served[config].case(self._manifest)] if config in group.served else []
        start = ragged_sizes.legal_case([*own, group.start], config, group.box)
        if start is None:
            group.never_run.add(config)
            return []
        return [(case, config) for case in ragged_sizes.for_fallback(start, config, group.box)]

    def _where_others_failed(self, group: _Group, config: Candidate) -> Iterator[Trial]:
        """Yield the problems that the config may serve, and at which another config of its variant was wrong."""
        failed = [] if self._log.has(group.start.problem, config) else self._log.of(group.start.problem)
        alike = (each for each in failed if each.candidate.variant is config.variant and not each.padding)
        problems = {describe(each.problem): each.problem for each in alike}
        for problem in problems.values():
            case = Case.nominal(self._manifest, problem, self._tables.gpu)
            if (config in group.fallbacks or ragged_sizes.is_inside(problem, group.box)) and can_run(case, config):
                yield case, config

    def _compare_bits(self, group: _Group, entry: Entry) -> None:
        """Compare a winner with the fallbacks of its order, and with one winner that the table had before this run."""
        case = entry.case(self._manifest)

        def alike(configs: Iterable[Candidate]) -> list[Candidate]:
            right = (config for config in configs if not self._log.has(entry.problem, config))
            return [config for config in right if config.order == entry.candidate.order and can_run(case, config)]

        earlier = alike(config for config in group.served if config in self._log.stored_entries)[:1]
        self._row_bits.check(case, [*alike([entry.candidate, *group.fallbacks]), *earlier], group.box)

    def _run(self, trials: list[Trial], won: list[Trial]) -> None:
        """Run the trials, and reject what fails. `won` has the cases at which configs have entries."""
        wrong = wrong_results(self._checker, trials)
        failures: dict[Candidate, list[Failure]] = defaultdict(list)
        for failure in wrong:
            failures[failure.config].append(failure)
        for own in failures.values():
            self._log.add(own[0])
        # A rejected config still serves the problems that it won, though the reference may have been corrected since.
        doubted = [(case, config) for case, config in won if self._log.has(case.problem, config)]
        refuted = [each for each in wrong_results(self._checker, doubted) if each.fault.cause != "no_reference"]
        for failure in refuted:
            self._log.add(failure, always=True)
        self._log.findings.refuted += refuted
        for config, own in failures.items():
            self._log.findings.untuned.append(own[0])
            good, variant = next((case for case, its in won if its == config), None), config.variant.name
            if variant not in self._advised and good and all(each.config != config for each in refuted):
                self._advised.add(variant)
                rule = suggest_requirement(self._checker, config, good, [failure.case for failure in own])
                self._log.findings.requirements[variant] = rule
        has_failed = {(*case_key(each.case), each.config) for each in (*wrong, *refuted)}
        self._run_padded([(case, c) for case, c in (*won, *trials) if (*case_key(case), c) not in has_failed])

    def _run_padded(self, passed: list[Trial]) -> None:
        """Verify configs on padded tensors, at the first of these cases that puts each free stride to use."""
        trials: list[Trial] = []
        for case, config in passed if can_judge_padding(self._manifest) else ():
            axes = () if case.padding else padded_axes(case, ODD_PADDING)
            new_axes = [axis for axis in axes if self._group(case).is_new(config, "padded", *axis)]  # marks them all
            if new_axes:
                trials += [(wider, config) for wider in padded_cases(case, config)]
        for failure in wrong_results(self._checker, trials):
            if failure.fault.cause != "no_reference":
                self._log.add(failure)
                self._log.findings.refuted.append(failure)

    def _ends(self, row: Entry | Task | FittedModel) -> list[Problem]:
        """Return the row's problem or, if it has ranges, the problems at their least and their greatest sizes."""
        least = most = row.problem
        for sizes in getattr(row, "region", ()) or filter(None, [getattr(row, "size_range", None)]):
            least = resized(self._manifest, least, sizes.axis, sizes.first)
            most = resized(self._manifest, most, sizes.axis, sizes.last)
        return [least] if least is most else [least, most]
