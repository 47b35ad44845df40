"""This module checks that tables still describe the binaries that they were measured with, and cover a workload."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelctl.build.workload_coverage import unmeasured
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError, KernelctlError
from kernelctl.runtime.entry_check import check_entries, check_model
from kernelctl.runtime.verified_check import unverified_configs
from kernelctl.spec.fitted.storage import selectors_path
from kernelctl.spec.manifest.model import Manifest, Problem, describe
from kernelctl.spec.size_range import as_written
from kernelctl.spec.tables.folders import is_shipped
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import all_targets
from kernelctl.spec.workload import Task


@dataclass
class CheckReport:
    """A `CheckReport` collects what `build --check` finds."""

    measured: int = 0
    estimated: int = 0
    selectors: int = 0
    stale: list[dict[str, Any]] = field(default_factory=list)
    unmeasured: list[dict[str, Any]] = field(default_factory=list)

    def add_tables(self, manifest: Manifest, tables: Sequence[Table], pool: CompilerPool) -> None:
        """Count the entries, and record the stale ones. An entry that cannot run at all raises an error."""
        owners = [table for table in tables for _ in table.entries]
        checks = check_entries(manifest, tables, pool)
        for table, check in zip(owners, checks, strict=True):
            entry = check.entry
            place = f"{table.file}: the entry for {entry} ({entry.candidate})"
            if check.illegal:
                raise InputError(f"{place} is illegal: {check.illegal}")
            if check.broken:
                raise KernelctlError(f"{place} does not build: {check.broken}")
            self.estimated += entry.estimated
            self.measured += not entry.estimated
            if check.stale:
                about = _about(manifest, table.gpu.name, as_written(entry.problem, entry.size_range), check.stale)
                self.stale.append({**about, "table": table.file, "estimated": entry.estimated})
        for table, model in [(each, model) for each in tables for model in each.models]:
            self.selectors += 1
            if reason := check_model(model, pool):
                about = _about(manifest, table.gpu.name, as_written(model.problem, *model.region), reason)
                self.stale.append({**about, "table": str(selectors_path(Path(table.file))), "estimated": False})
        # Where entries are stale, the cause is most likely the same, and so is the remedy.
        stale_files = {finding["table"] for finding in self.stale}
        for table in tables:
            if stale_files.isdisjoint([table.file, str(selectors_path(Path(table.file)))]):
                for choices, reason in unverified_configs(manifest, table, pool):
                    about = _about(manifest, table.gpu.name, choices, reason)
                    self.stale.append({**about, "table": table.file, "estimated": False})

    def add_workload(
        self, manifest: Manifest, tables: Sequence[Table], models: Sequence[str], tasks: Sequence[Task]
    ) -> None:
        """Record each problem that no measured and verified entry serves, on each of the GPU models."""
        for model in models:
            entries = {e.key: e for table in reversed(tables) if table.gpu.name == model for e in table.entries}
            for task, gap, reason in unmeasured(manifest, entries.values(), (t for t in tasks if not t.region)):
                self.unmeasured.append(_about(manifest, model, as_written(task.problem, gap), reason))
            fitted = [each for table in tables if table.gpu.name == model for each in table.models]
            for task in (task for task in tasks if task.region):
                covering = [each for each in fitted if each.covers(task.problem, task.region, task.sms)]
                if not any(each.entries[0].checked == "reference" for each in covering):
                    reason = "unverified" if covering else "missing"
                    self.unmeasured.append(_about(manifest, model, as_written(task.problem, *task.region), reason))


def gpus_to_cover(tables: Sequence[Table], target_names: Sequence[str], gpus: Sequence[str]) -> list[str]:
    """Return the named GPU models, or else all that have a table. A target with no model stands for itself.

    A shipped table does not show where a user deploys, so it counts only for the target's own card, and only if the
    user has no table for that target.
    """
    models = list(gpus)
    for target in [] if gpus else target_names:
        measured = [table for table in tables if table.gpu.target == target and table.gpu.name != target]
        tuned = [table.gpu.name for table in measured if not is_shipped(table)]
        tuned = tuned or [table.gpu.name for table in measured if table.gpu.name == all_targets()[target].card.name]
        related = {table.gpu.target for table in tables if table.entries and table.gpu.name != table.gpu.target}
        is_served = any(
            target in all_targets()[other].card.targets or other == all_targets()[target].also_runs for other in related
        )
        models += dict.fromkeys(tuned) or ([] if is_served else [target])
    return models


def describe_finding(finding: dict[str, Any]) -> str:
    """Return a finding as one line of text."""
    estimate = " (an estimate)" if finding.get("estimated") else ""
    where = finding.get("table", finding["gpu"])
    subject = f"{finding['kernel']} {describe(finding['problem'])}".rstrip()
    return f"{where}: {subject}{estimate}: {finding['reason']}"


def _about(manifest: Manifest, gpu: str, problem: Problem, reason: str) -> dict[str, Any]:
    return {"kernel": manifest.name, "gpu": gpu, "problem": dict(problem), "reason": reason}
