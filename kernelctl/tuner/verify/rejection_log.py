"""This module keeps one table's rejections during a run, and tracks the changes to write."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from kernelctl.errors import InputError
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate, Problem
from kernelctl.spec.padding import with_padding
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.tuner.verify.checker import Checker, Trial
from kernelctl.tuner.verify.legal_cases import can_run
from kernelctl.tuner.verify.verifier import Failure, Findings, KernelTables

# These causes say that a config cannot be run or timed here, and not that it is wrong.
NOT_WRONG = {"compile_error", "resources", "launch_error", "impossible_time", "environment"}
QUICK_BYTES = 4 << 20  # on tensors this small, a config that passes the deadline hangs; on larger, it may be slow


def is_wrong(failure: Failure) -> bool:
    """Return whether a failure shows a defect of the config."""
    if failure.fault.cause == "timeout":
        return failure.case.nbytes <= QUICK_BYTES
    return failure.fault.cause not in NOT_WRONG


def wrong_results(checker: Checker, trials: list[Trial]) -> list[Failure]:
    """Run the trials, and return those that show a defect."""
    verdicts = zip(trials, checker.check(trials), strict=True)
    return list(filter(is_wrong, (Failure(*trial, fault) for trial, fault in verdicts if fault)))


class RejectionLog:
    """A `RejectionLog` starts with a table's rejections, and gains and loses some as configs are verified."""

    def __init__(self, tables: KernelTables, checker: Checker) -> None:
        self._manifest, self._gpu, self._checker = tables.manifest, tables.gpu, checker
        self.findings = Findings()
        self.additions = 0
        self._rows: dict[tuple[Any, ...], dict[Candidate, list[Rejection]]] = defaultdict(dict)  # by choices
        for each in tables.own.rejected:
            self._alike(each.problem).setdefault(each.candidate, []).append(each)
        self.stored_entries: dict[Candidate, list[Entry]] = defaultdict(list)  # the measured ones, for this target
        for entry in (entry for table in (tables.own, *tables.others) for entry in table.all_entries):
            if entry.gpu.target == tables.gpu.target and not entry.estimated and not entry.outdated:
                self.stored_entries[entry.candidate].append(entry)

    def all(self) -> tuple[Rejection, ...]:
        return tuple(each for alike in self._rows.values() for own in alike.values() for each in own)

    def of(self, problem: Problem) -> list[Rejection]:
        """Return the rejections that have the problem's compile-time choices."""
        return [each for own in self._alike(problem).values() for each in own]

    def has(self, problem: Problem, config: Candidate) -> bool:
        return bool(self._alike(problem).get(config))

    def add(self, failure: Failure, always: bool = False) -> None:
        """Record a failure if it is the config's first, or if it shows that a stored entry is wrong."""
        case, config, fault = failure
        rejection = Rejection(case.problem, config, fault.cause, self._gpu.cap(case.gpu.sms), padding=case.padding)
        known = self._alike(case.problem).setdefault(config, [])
        refutes = any(rejection.refutes(self._manifest, entry) for entry in self.stored_entries.get(config, ()))
        if (always or refutes or case.padding or not known) and all(each.key != rejection.key for each in known):
            known.append(replace(rejection, evidence=self._checker.evidence(case, config)))
            self.findings.rejected.append(known[-1])
            self.additions += 1

    def recheck(self, rejection: Rejection, fresh: bool) -> bool:
        """Remove a stored rejection if it no longer holds, and return whether it was removed.

        Unless the run is `fresh`, it is checked again only if its evidence has changed, since a race may pass by luck.
        A reference that failed may have lacked only a file or a package, so that is always tried again.
        """
        config, failures = rejection.candidate, []
        try:
            case = Case.nominal(self._manifest, rejection.problem, self._gpu.capped(rejection.sms))
            case = with_padding(case, rejection.padding)
        except InputError:
            case = None
        if case and can_run(case, config):
            evidence = self._checker.evidence(case, config)
            is_settled = evidence == rejection.evidence and rejection.cause != "no_reference"
            if evidence is None or (is_settled and not fresh):
                return False
            failures = wrong_results(self._checker, [(case, config)])
        self._alike(rejection.problem)[config].remove(rejection)
        self.findings.cleared.append(rejection)
        for failure in failures:
            self.add(failure, always=True)
        return not failures

    def _alike(self, problem: Problem) -> dict[Candidate, list[Rejection]]:
        return self._rows[self._manifest.choices_key(problem)]
