"""Finding the entries that `tune --stale` refreshes."""

from collections.abc import Sequence
from pathlib import Path

from kernelctl.compiler.pool import CompilerPool
from kernelctl.runtime.audit import audit
from kernelctl.spec.manifest import Manifest
from kernelctl.spec.table import load_table, table_path
from kernelctl.spec.target import Gpu
from kernelctl.spec.workload import Task


def stale_tasks(
    manifests: Sequence[Manifest], folder: Path, gpu: Gpu, pool: CompilerPool, measured: bool
) -> list[Task]:
    """An estimate cannot replace a measurement, so without `measured` only estimates are refreshed."""
    tasks = []
    for manifest in manifests:
        if (path := table_path(folder, gpu.name, manifest.name)).exists():
            for verdict in audit(manifest, load_table(manifest, path, keep_outdated=True).entries, pool):
                if verdict.fault and (measured or verdict.entry.estimated):
                    tasks.append(Task(manifest, verdict.entry.problem, verdict.entry.sms))
    return tasks
