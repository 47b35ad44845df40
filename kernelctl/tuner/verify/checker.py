"""This module runs untimed checks of configs, each at most once."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import DriverError, InputError, MachineError
from kernelctl.files import digest
from kernelctl.measure.results import Fault
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.runtime.verified_check import describe_config
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.verified import VerifiedConfig
from kernelctl.tuner.candidates import compiled
from kernelctl.tuner.journal import CaseJournal, Journal, build_key
from kernelctl.tuner.journal_key import verification_inputs
from kernelctl.worker import WorkerDied

Trial = tuple[Case, Candidate]


class Checker:
    """A `Checker` verifies configs at cases. It remembers every verdict, and the journal remembers the passes."""

    def __init__(self, runners: RunnerPool, journal: Journal, pool: CompilerPool) -> None:
        self._runners, self._journal, self._pool = runners, journal, pool
        self._verdicts: dict[tuple[Any, ...], Fault | None] = {}

    def check(self, trials: Iterable[Trial]) -> list[Fault | None]:
        """Return each config's fault at its case, or None. Trials of one case share its inputs and reference.

        A config that does not build for its case, or a case too large for the card, has no fault: neither is served.
        """
        trials = list(trials)
        by_case: dict[tuple[Any, ...], dict[Candidate, Case]] = defaultdict(dict)
        for case, config in trials:
            if (*case_key(case), config) not in self._verdicts:
                by_case[case_key(case)][config] = case
                self._pool.start(make_plan(case, config))
        for key, cases in by_case.items():
            faults = self._check_case(next(iter(cases.values())), list(cases))
            self._verdicts |= {(*key, config): faults.get(config) for config in cases}
        return [self._verdicts[(*case_key(case), config)] for case, config in trials]

    def compare_rows(self, larger: Trial, smaller: Trial) -> Fault | None:
        """Return a fault unless the smaller batch's rows have the same bits as the larger batch's first rows."""
        one, other = self.compiled(*larger), self.compiled(*smaller)
        if not one or not other:
            return None
        journal, key = self._case_journal(larger[0]), f"{build_key(one)} {build_key(other)} {smaller[0].problem}"
        if key in journal.passes():
            return None
        try:
            fault = self._runners.compare_rows(larger[0], one, smaller[0], other)
        except ProblemTooLarge:
            return None
        journal.set_passes({key: not _conclusive(larger[0], fault)})
        return fault

    def evidence(self, case: Case, config: Candidate) -> str | None:
        """Return a hash of all that decides the config's verdict at the case, or None if it does not build."""
        if not (built := self.compiled(case, config)):
            return None
        return digest(json.dumps([build_key(built), verification_inputs(case, self._pool)]))[:16]

    def record(self, case: Case, config: Candidate, is_fallback: bool) -> VerifiedConfig | None:
        """Return what is stored of a config that has passed its checks, or None if it does not compile."""
        return describe_config(case.manifest, config, case.problem, case.gpu.target, is_fallback, self._pool.build)

    def compiled(self, case: Case, config: Candidate) -> CompiledConfig | None:
        built = compiled(self._pool, case, make_plan(case, config))
        return None if isinstance(built, Fault) else built

    def _check_case(self, case: Case, configs: list[Candidate]) -> dict[Candidate, Fault | None]:
        journal = self._case_journal(case)
        passed = journal.passes()
        todo = {c: built for c in configs if (built := self.compiled(case, c)) and build_key(built) not in passed}
        try:
            faults = dict(zip(todo, self._runners.check(case, list(todo.values())) if todo else [], strict=True))
        except ProblemTooLarge:
            return {}
        except (InputError, DriverError, WorkerDied) as error:
            if isinstance(error, WorkerDied) and error.is_external:
                raise
            return dict.fromkeys(todo, Fault("no_reference", str(error).splitlines()[0]))
        journal.set_passes({build_key(todo[c]): not _conclusive(case, fault) for c, fault in faults.items()})
        return faults

    def _case_journal(self, case: Case) -> CaseJournal:
        return CaseJournal(self._journal, case, self._runners.card, self._pool, self._runners.deadline)


def case_key(case: Case) -> tuple[Any, ...]:
    return (case.gpu.sms, *case.problem.values(), *case.padding.items())


def _conclusive(case: Case, fault: Fault | None) -> Fault | None:
    """Return the fault. One that is not the config's says nothing either way, so the run cannot go on."""
    if fault and fault.cause == "environment":
        raise MachineError(f"{case} could not be verified: {fault.detail}; the same command resumes this run")
    return fault
