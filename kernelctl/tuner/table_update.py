"""This module holds one kernel's table during a run: what it had, and the results that are to go into it."""

from collections import defaultdict
from collections.abc import Sequence

from kernelctl.errors import InputError
from kernelctl.spec.entry import Entry, EntryKey, line_key
from kernelctl.spec.fitted.storage import MAX_SELECTOR_BYTES, NO_ROOM, selectors_path
from kernelctl.spec.manifest.model import Manifest, Problem
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.size_range import SizeRange, SizeRegion
from kernelctl.spec.tables.folders import inherited, table_path
from kernelctl.spec.tables.writer import TableWriter
from kernelctl.spec.workload import Task
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.verify.verifier import Findings, KernelTables


class TableUpdate:
    """A `TableUpdate` gives jobs the entries that they compete with, and writes their results."""

    def __init__(self, context: TuneContext, manifest: Manifest, tasks: Sequence[Task]) -> None:
        self.manifest, self._is_debug = manifest, context.options.debug
        self.path = table_path(context.folder, context.gpu.name, manifest.name)
        self._writer = TableWriter(manifest, self.path, context.gpu)
        table = self._writer.read()
        self.entries = [entry for entry in table.entries if not entry.outdated]
        self._models = table.models
        self._by_key = {entry.key: entry for entry in self.entries}
        self._by_line: dict[EntryKey, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            if entry.size_range:
                self._by_line[entry.line(manifest, entry.size_range.axis)].append(entry)
        others = [each for each in context.warm_start.tables(manifest) if each.file != table.file]
        is_asked = context.options.batch_invariant
        if is_asked and not manifest.batch_sizes:
            raise InputError(f"--batch-invariant: the manifest of {manifest.name} has no `batch_sizes`")
        is_marked = table.batch_invariant
        if manifest.specializes:
            of_plain = inherited(manifest, context.warm_start.tables(load_manifest(manifest.folder)))
            plain_path = str(self.path.with_stem(manifest.specializes[0]))
            is_marked |= any(each.batch_invariant and each.file == plain_path for each in of_plain)
            others += of_plain
        if is_asked and table.all_entries and not is_marked:
            raise InputError(f"{self.path} was tuned without --batch-invariant; give --tables another folder")
        self.batch_invariant = is_asked or is_marked
        tables = KernelTables(manifest, context.gpu, table, others, tasks, self.batch_invariant)
        self.verifier = context.backend.verifier(tables)
        self.findings = Findings()  # all that has been written
        self.changed = False
        self.has_new_records = False  # of verified configs, beside the table

    def entry_for(self, problem: Problem, sms: int | None) -> Entry | None:
        """Return the table's entry for exactly this problem."""
        return self._by_key.get((*problem.values(), sms or 0))

    def ranges_overlapping(self, problem: Problem, sizes: SizeRange, sms: int | None) -> list[Entry]:
        line = self._by_line.get(line_key(self.manifest, problem, sizes.axis, sms), [])
        return [entry for entry in line if entry.size_range and entry.size_range.without(sizes) != [entry.size_range]]

    def check_room_for_selector(self, problem: Problem, region: SizeRegion, sms: int | None) -> None:
        """Raise InputError now if a selector for the region is unlikely to fit the kernel's file once it is fitted."""
        path, is_refit = selectors_path(self.path), any(model.is_for(problem, region, sms) for model in self._models)
        if self._models and not is_refit and path.stat().st_size * (1 + 1 / len(self._models)) > MAX_SELECTOR_BYTES:
            raise InputError(f"{path}: {NO_ROOM}")

    def write(self, results: Sequence[TuneResult]) -> None:
        """Merge the results' entries into the table, together with all that verification has found so far."""
        found = self.verifier.take_findings()
        entries = [entry for result in results for entry in result.entries]
        changed = None
        if (entries or found.rejected or found.cleared) and not self._is_debug:
            changed = self._writer.merge(entries, self.batch_invariant and bool(entries), found.rejected, found.cleared)
        self.findings.extend(found)
        self.changed |= changed is not None
        for result in results:
            result.batch_invariant = self.batch_invariant
            if result.entries and not self._is_debug:
                result.table = self.path
                result.changed = any(entry.key in (changed or ()) for entry in result.entries)
            if result.selector and not self._is_debug:
                result.table = selectors_path(self.path)
                result.changed = self._writer.add_model(result.selector, self.batch_invariant)
                result.reason = None if result.changed else "the selector that comes from a fuller tune is kept"
        has_news = found.verified or any(result.entries or result.selector for result in results)
        if has_news and self.findings.verified:
            self.has_new_records |= self._writer.add_verified(self.findings.verified)
