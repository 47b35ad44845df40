"""Whether tables still describe the binaries that they were measured with, and cover a workload."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError, KernelctlError
from kernelctl.runtime.audit import audit
from kernelctl.spec.manifest import Manifest, Problem, describe
from kernelctl.spec.table import Table


@dataclass
class Findings:
    measured: int = 0
    estimated: int = 0
    stale: list[dict[str, Any]] = field(default_factory=list)
    unmeasured: list[dict[str, Any]] = field(default_factory=list)

    def add_tables(self, manifest: Manifest, tables: Sequence[Table], pool: CompilerPool) -> None:
        """An entry that cannot run at all is an error, not a finding."""
        owners = [table for table in tables for _ in table.entries]
        verdicts = audit(manifest, [entry for table in tables for entry in table.entries], pool)
        for table, verdict in zip(owners, verdicts, strict=True):
            entry = verdict.entry
            place = f"{table.file}: the entry for {entry} ({entry.candidate})"
            if verdict.illegal:
                raise InputError(f"{place} is illegal: {verdict.illegal}")
            if verdict.broken:
                raise KernelctlError(f"{place} does not build: {verdict.broken}")
            self.estimated += entry.estimated
            self.measured += not entry.estimated
            if verdict.stale:
                about = _about(manifest, table.gpu.name, entry.problem, verdict.stale)
                self.stale.append({**about, "table": table.file, "estimated": entry.estimated})

    def add_workload(
        self, manifest: Manifest, tables: Sequence[Table], places: Sequence[str], problems: Sequence[Problem]
    ) -> None:
        """Every problem must be measured and verified on each GPU model in `places`."""
        for place in places:
            entries = {e.key: e for table in reversed(tables) if table.gpu.name == place for e in table.entries}
            for problem in problems:
                entry = entries.get((*problem.values(), 0))
                if entry is None or entry.estimated or entry.checked != "reference":
                    reason = "missing" if entry is None else "estimated" if entry.estimated else "unverified"
                    self.unmeasured.append(_about(manifest, place, problem, reason))


def places_to_cover(tables: Sequence[Table], target_names: Sequence[str], gpus: Sequence[str]) -> list[str]:
    """The named GPU models, or else all that have a table. A target with no model at all stands for itself."""
    places = list(gpus)
    for target in [] if gpus else target_names:
        models = [table.gpu.name for table in tables if table.gpu.target == target and table.gpu.name != target]
        places += dict.fromkeys(models) or [target]
    return places


def line_for(finding: dict[str, Any]) -> str:
    estimate = " (an estimate)" if finding.get("estimated") else ""
    where = finding.get("table", finding["gpu"])
    return f"{where}: {finding['kernel']} {describe(finding['problem'])}{estimate}: {finding['reason']}"


def _about(manifest: Manifest, gpu: str, problem: Problem, reason: str) -> dict[str, Any]:
    return {"kernel": manifest.name, "gpu": gpu, "problem": dict(problem), "reason": reason}
