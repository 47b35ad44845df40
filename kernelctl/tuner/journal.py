"""The journal stores each result as it arrives, so that a killed run resumes and nothing is measured twice."""

import json
import uuid
from collections.abc import Mapping

from kernelctl.compiler.pool import CompilerPool
from kernelctl.device.context import DeviceInfo
from kernelctl.files import digest
from kernelctl.measure.results import Result, Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.measure.worker.inputs import SEED
from kernelctl.spec.entry import METHOD
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.tuner.journal_file import JournalFile, JournalRow
from kernelctl.tuner.journal_key import verification_inputs


class Journal(JournalFile):
    """A `Journal` is the journal as one run sees it. A `fresh` run reads nothing, and replaces the rows it repeats."""

    def __init__(self, fresh: bool = False) -> None:
        super().__init__()
        self.fresh = fresh


class CaseJournal:
    """A `CaseJournal` reads and writes the journal's results for one case on one model of GPU."""

    def __init__(self, journal: Journal, case: Case, card: DeviceInfo, pool: CompilerPool, deadline: float) -> None:
        self._journal, self._problem, self._deadline = journal, case.problem, deadline
        self._about = (case.manifest.name, card.gpu.name, json.dumps(case.problem))
        self._setting = digest(json.dumps([self._about, card.driver, METHOD, SEED, verification_inputs(case, pool)]))
        stored = [] if journal.fresh else journal.rows_with(self._setting)
        self._rows = {(row.stage, row.build): row for row in stored}

    def read(self, stage: str, builds: Mapping[Candidate, CompiledConfig]) -> dict[Candidate, Result] | None:
        """Return the stored results of these configs, or None unless all were measured together and still hold."""
        rows = [row for build in builds.values() if (row := self._rows.get((stage, build_key(build))))]
        if len(rows) < len(builds) or len({row.heat for row in rows}) != 1 or not all(map(self._still_holds, rows)):
            return None
        return {candidate: row.result for candidate, row in zip(builds, rows, strict=True)}

    def write(
        self, stage: str, builds: Mapping[Candidate, CompiledConfig], results: Mapping[Candidate, Result]
    ) -> None:
        """Store the results of configs that were measured together."""
        heat, (kernel, gpu, _) = uuid.uuid4().hex, self._about
        rows = [
            JournalRow(
                setting=self._setting,
                build=build_key(build),
                stage=stage,
                heat=heat,
                kernel=kernel,
                gpu=gpu,
                problem=dict(self._problem),
                variant=candidate.variant.name,
                config=dict(candidate.config),
                result=results[candidate],
                deadline=self._deadline,
            )
            for candidate, build in builds.items()
        ]
        self._journal.add(rows)
        self._rows |= {(stage, row.build): row for row in rows}

    def passes(self) -> set[str]:
        """Return the keys of the untimed checks that have passed at this case."""
        return set() if self._journal.fresh else self._journal.passes_with(self._setting)

    def set_passes(self, verdicts: Mapping[str, bool]) -> None:
        """Store whether each of these untimed checks has passed."""
        if verdicts:
            self._journal.set_passes(self._setting, verdicts)

    def _still_holds(self, row: JournalRow) -> bool:
        """Return False for a result that another try might change."""
        if isinstance(row.result, Timing):
            return not row.result.disturbed
        return row.result.cause != "environment" and (row.result.cause != "timeout" or row.deadline >= self._deadline)


def build_key(build: CompiledConfig) -> str:
    """Return a config's key in the journal. Configs with the same cubins, entry symbols and launch share one."""
    symbols = digest(" ".join(cubin.resources.symbol for cubin in build.cubins))[:8]
    return " ".join([*(cubin.hash for cubin in build.cubins), symbols, build.plan.hash])
