"""Finding the entries that `tune --stale` refreshes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelctl.compiler.pool import CompilerPool
from kernelctl.runtime.entry_check import check_entries
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.size_range import resized
from kernelctl.spec.tables.folders import table_path
from kernelctl.spec.tables.table import Entry, load_table
from kernelctl.spec.target import GpuModel
from kernelctl.spec.workload import Task


def stale_tasks(
    manifests: Sequence[Manifest], folder: Path, gpu: GpuModel, pool: CompilerPool, measured: bool
) -> list[Task]:
    """An estimate cannot replace a measurement, so without `measured` only estimates are refreshed."""
    tasks: list[Task] = []
    for manifest in manifests:
        if (path := table_path(folder, gpu.name, manifest.name)).exists():
            for verdict in check_entries(manifest, load_table(manifest, path, keep_outdated=True).entries, pool):
                if verdict.fault and (measured or verdict.entry.estimated):
                    _add(tasks, manifest, verdict.entry)
    return tasks


def _add(tasks: list[Task], manifest: Manifest, entry: Entry) -> None:
    """Ranges that meet are tuned as one."""
    span = entry.span
    if span and tasks and (last := tasks[-1]).span and last.manifest is manifest and last.sms == entry.sms:
        before = resized(manifest, entry.problem, span.axis, last.span.last)
        if (last.span.axis, last.span.last + 1, last.problem) == (span.axis, span.first, before):
            span = replace(span, first=last.span.first)
            tasks.pop()
    problem = resized(manifest, entry.problem, span.axis, span.last) if span else entry.problem
    tasks.append(Task(manifest, problem, entry.sms, span=span))
