"""Whether tables still describe the binaries that they were measured with, and cover a workload."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError, KernelctlError
from kernelctl.runtime.entry_check import check_entries
from kernelctl.spec.manifest.model import Manifest, Problem, describe
from kernelctl.spec.size_range import SizeRange, as_written, resized
from kernelctl.spec.tables.table import Entry, Table
from kernelctl.spec.workload import Task


@dataclass
class CheckReport:
    measured: int = 0
    estimated: int = 0
    stale: list[dict[str, Any]] = field(default_factory=list)
    unmeasured: list[dict[str, Any]] = field(default_factory=list)

    def add_tables(self, manifest: Manifest, tables: Sequence[Table], pool: CompilerPool) -> None:
        """An entry that cannot run at all is an error, not a finding."""
        owners = [table for table in tables for _ in table.entries]
        verdicts = check_entries(manifest, [entry for table in tables for entry in table.entries], pool)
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
                about = _about(manifest, table.gpu.name, as_written(entry.problem, entry.span), verdict.stale)
                self.stale.append({**about, "table": table.file, "estimated": entry.estimated})

    def add_workload(
        self, manifest: Manifest, tables: Sequence[Table], places: Sequence[str], tasks: Sequence[Task]
    ) -> None:
        """Every problem must be measured and verified on each GPU model in `places`, or lie in a range that is."""
        for place in places:
            entries = {e.key: e for table in reversed(tables) if table.gpu.name == place for e in table.entries}
            for task in tasks:
                found = [entry for entry in entries.values() if _overlaps(entry, task)]
                good = [entry for entry in found if not entry.estimated and entry.checked == "reference"]
                poor = [entry for entry in found if entry not in good]
                reason = "missing" if not poor else "estimated" if poor[0].estimated else "unverified"
                gaps = [task.span] if task.span or not good else []
                for entry in good if task.span else ():
                    gaps = [
                        part
                        for gap in gaps
                        if gap
                        for part in gap.without(SizeRange(gap.axis, *entry.bounds(gap.axis)))
                    ]
                self.unmeasured += [_about(manifest, place, as_written(task.problem, gap), reason) for gap in gaps]


def _overlaps(entry: Entry, task: Task) -> bool:
    if (span := task.span or entry.span) is None:
        return entry.key == (*task.problem.values(), task.sms or 0)
    least, most = entry.bounds(span.axis)
    first, last = (span.first, span.last) if task.span else (int(task.problem[span.axis]),) * 2
    line = (*resized(task.manifest, task.problem, span.axis, 1).values(), task.sms or 0)
    return least <= last and first <= most and entry.line(task.manifest, span.axis) == line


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
