"""Finding the entries that `tune --stale` refreshes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelctl.compiler.pool import CompilerPool
from kernelctl.runtime.audit import audit
from kernelctl.spec.manifest import Manifest
from kernelctl.spec.span import resized
from kernelctl.spec.table import Entry, load_table
from kernelctl.spec.table_folders import table_path
from kernelctl.spec.target import Gpu
from kernelctl.spec.workload import Task


def stale_tasks(
    manifests: Sequence[Manifest], folder: Path, gpu: Gpu, pool: CompilerPool, measured: bool
) -> list[Task]:
    """An estimate cannot replace a measurement, so without `measured` only estimates are refreshed."""
    tasks: list[Task] = []
    for manifest in manifests:
        if (path := table_path(folder, gpu.name, manifest.name)).exists():
            for verdict in audit(manifest, load_table(manifest, path, keep_outdated=True).entries, pool):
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
