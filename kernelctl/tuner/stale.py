"""This module finds the entries that `tune --stale` tunes again."""

from collections.abc import Sequence
from dataclasses import replace

from kernelctl.runtime.entry_check import check_entries, check_model
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.size_range import resized
from kernelctl.spec.tables.folders import table_path
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.workload import Task
from kernelctl.tuner.context import TuneContext


def stale_tasks(context: TuneContext, manifests: Sequence[Manifest]) -> list[Task]:
    """Return a task for each stale entry and selector. With no GPU, only estimates can be replaced."""
    tasks: list[Task] = []
    for manifest in manifests:
        if (path := table_path(context.folder, context.gpu.name, manifest.name)).exists():
            table, is_measuring = load_table(manifest, path, keep_outdated=True), context.backend.status == "measured"
            for check in check_entries(manifest, [table], context.pool):
                if check.fault and (is_measuring or check.entry.estimated):
                    _add(tasks, manifest, check.entry)
            stale = (model for model in table.models if is_measuring and check_model(model, context.pool))
            tasks += (Task(manifest, model.problem, model.sms, region=model.region) for model in stale)
    return tasks


def _add(tasks: list[Task], manifest: Manifest, entry: Entry) -> None:
    """Append the entry's task. A range that starts where the last task's ends is joined to it."""
    sizes = entry.size_range
    if sizes and tasks and (last := tasks[-1]).size_range and last.manifest is manifest and last.sms == entry.sms:
        before = resized(manifest, entry.problem, sizes.axis, last.size_range.last)
        if (last.size_range.axis, last.size_range.last + 1, last.problem) == (sizes.axis, sizes.first, before):
            sizes = replace(sizes, first=last.size_range.first)
            tasks.pop()
    problem = resized(manifest, entry.problem, sizes.axis, sizes.last) if sizes else entry.problem
    tasks.append(Task(manifest, problem, entry.sms, size_range=sizes))
