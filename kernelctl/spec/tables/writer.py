"""This module adds winners and rejections to a table's file, and keeps what else the file has."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelctl.errors import InputError
from kernelctl.files import locked, read_input, write_atomically
from kernelctl.spec import yaml_text
from kernelctl.spec.entry import Entry, EntryKey
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.fitted.storage import MAX_SELECTOR_BYTES, NO_ROOM, selectors_path, selectors_text
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.size_range import SizeRange
from kernelctl.spec.tables.comments import END, Comments, Owner, find_comments
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.spec.tables.table import Table, load_table
from kernelctl.spec.tables.verified import VerifiedConfig, merge_verified
from kernelctl.spec.target import GpuModel


class TableWriter:
    """A `TableWriter` merges results into one table, beside those of any other process that writes it."""

    def __init__(self, manifest: Manifest, path: Path, gpu: GpuModel) -> None:
        self.path, self._manifest, self._gpu = path, manifest, gpu
        self._data: bytes | None = None  # the file as it was last read or written
        self._selectors_data: bytes | None = None  # the same of the selectors' file
        self._table = Table(manifest.name, gpu, (), str(path), manifest.specializes)
        self._entry_lines: dict[EntryKey, tuple[Entry, GpuModel, str]] = {}

    def read(self) -> Table:
        """Return the table as it is on disk, or an empty one. It is parsed only if another process has changed it."""
        data, selectors_data = (
            read_input(path, yaml_text.MAX_BYTES) if path.exists() else None
            for path in (self.path, selectors_path(self.path))
        )
        if data is None:
            self._table = Table(self._manifest.name, self._gpu, (), str(self.path), self._manifest.specializes)
        elif (data, selectors_data) != (self._data, self._selectors_data):
            self._table = load_table(self._manifest, self.path, keep_outdated=True)
        self._data, self._selectors_data = data, selectors_data
        return self._table

    def merge(
        self,
        entries: Iterable[Entry],
        batch_invariant: bool = False,
        rejected: Iterable[Rejection] = (),
        cleared: Iterable[Rejection] = (),
    ) -> set[EntryKey] | None:
        """Add entries and rejections, and remove the `cleared` rejections.

        Return the keys of the entries that changed, or None if the file did not. `batch_invariant` marks the table,
        which then stays marked.
        """
        with locked(self.path.resolve().parent):
            old = self.read()
            gone = {rejection.key for rejection in cleared}
            rejections = {each.key: each for each in old.rejected if each.key not in gone}
            rejections |= {each.key: each for each in rejected}
            new = replace(
                old,
                entries=merged_entries(self._manifest, old.entries, entries, rejections.values()),
                batch_invariant=batch_invariant or old.batch_invariant,
                rejected=tuple(rejections[key] for key in sorted(rejections)),
            )
            before = {entry.key: entry for entry in old.entries}
            changed = {e.key for e in new.entries if before.get(e.key) is not e and before.get(e.key) != e}
            is_same = not changed and len(before) == len(new.entries)
            if is_same and rejections == {each.key: each for each in old.rejected}:
                return None
            if not new.models and not any(entry.gpu == old.gpu for entry in new.entries):
                new = replace(new, gpu=self._gpu)
            data = "".join(f"{line}\n" for line in self._lines(old, new)).encode()
            if len(data) > yaml_text.MAX_BYTES:
                raise InputError(
                    f"{self.path}: with these results it would be larger than the limit of "
                    f"{yaml_text.MAX_BYTES >> 20} MiB; tune ranges of sizes, or give --tables another folder"
                )
            write_atomically(self.path, data)
            self._data, self._table = data, new
            return changed

    def add_model(self, model: FittedModel, batch_invariant: bool = False) -> bool:
        """Store a fitted selector ahead of the others, in place of any that it covers. Return whether it was stored.

        One for the very region of another only takes its place. One that was fitted on a part of the space comes after
        the full ones, replaces none of them, and is not stored where one of them covers it.
        """
        with locked(self.path.resolve().parent):
            table = self.read()
            covering = (old for old in table.models if old.covers(model.problem, model.region, model.sms))
            if model.partial and any(not old.partial and not old.unusable for old in covering):
                return False
            models = _with_model(table.models, model)
            path, data = selectors_path(self.path), selectors_text(table.kernel, table.gpu, models).encode()
            if len(data) > MAX_SELECTOR_BYTES:
                raise InputError(f"{path}: {NO_ROOM}")
            if self._data is None or batch_invariant > table.batch_invariant:
                marked = replace(table, batch_invariant=batch_invariant)
                write_atomically(self.path, "".join(f"{line}\n" for line in self._lines(table, marked)).encode())
            write_atomically(path, data)
            return True

    def add_verified(self, records: Iterable[VerifiedConfig]) -> bool:
        """Record verified configs beside the table, unless it is empty. Return whether the record changed."""
        if not self.path.exists():
            return False
        with locked(self.path.resolve().parent):
            table = self.read()
            return bool(table.all_entries) and merge_verified(self._manifest, table, records)

    def _lines(self, old: Table, new: Table) -> Iterator[str]:
        """Yield the new table's text, with the comments of the old one."""
        header = {key: yaml_text.line({key: value})[1:-1] for key, value in new.header().items()}
        rows: dict[Owner, str] = {(key, None): line for key, line in header.items()}
        rows["entries", None] = "entries:"
        rows |= {("entries", index): self._entry_line(entry, new.gpu) for index, entry in enumerate(new.entries)}
        if new.rejected:
            rows["rejected", None] = "rejected:"
            rows |= {("rejected", i): f"- {yaml_text.line(each.to_json())}" for i, each in enumerate(new.rejected)}
        comments = self._moved(find_comments(self._data or b""), old, new, rows)
        for owner, line in rows.items():
            own = comments.get(owner, Comments())
            yield from own.above
            yield "  ".join([line, *own.beside])
        yield from comments.get(END, Comments()).above

    def _entry_line(self, entry: Entry, header: GpuModel) -> str:
        known = self._entry_lines.get(entry.key)
        if not known or known[0] is not entry or known[1] != header:
            known = self._entry_lines[entry.key] = entry, header, f"- {yaml_text.line(entry.to_json(header))}"
        return known[2]

    def _moved(
        self, comments: Mapping[Owner, Comments], old: Table, new: Table, rows: Collection[Owner]
    ) -> dict[Owner, Comments]:
        """Return the comments by their new rows. Those of a row that is gone go above the next row, or at the end."""
        moved: dict[Owner, Comments] = defaultdict(Comments)
        before, after = (self._places(table) if comments else {} for table in (old, new))
        for (key, index), own in comments.items():
            owner, is_same_row = (key, index), True
            if index is not None:
                place = before[key][index] if index < len(before.get(key, ())) else None
                new_index = len(after.get(key, ())) if place is None else bisect_left(after[key], place)
                owner, is_same_row = (key, new_index), place in after.get(key, [])[new_index : new_index + 1]
            if owner in rows and is_same_row:
                moved[owner].above += own.above
                moved[owner].beside += own.beside
            else:
                moved[owner if owner in rows else END].above += own.above + own.beside
        return moved

    def _places(self, table: Table) -> dict[str, list[Any]]:
        entries = [_place(self._manifest, entry) for entry in table.entries]
        return {"entries": entries, "rejected": [rejection.key for rejection in table.rejected]}


def merged_entries(
    manifest: Manifest, old: Sequence[Entry], new: Iterable[Entry], rejected: Iterable[Rejection] = ()
) -> tuple[Entry, ...]:
    """Return the entries in a table's order, after each new one has replaced what yields to it or was found wrong."""
    of_config = defaultdict(list)
    for rejection in rejected:
        of_config[rejection.candidate].append(rejection)

    def yields(entry: Entry, other: Entry) -> bool:
        is_refuted = any(rejection.refutes(manifest, entry) for rejection in of_config.get(entry.candidate, ()))
        return entry.yields_to(other) or (is_refuted and not other.estimated)

    singles = {entry.key: entry for entry in old if not entry.size_range}
    lines: dict[EntryKey, list[tuple[SizeRange, Entry]]] = defaultdict(list)
    for entry in old:
        if sizes := entry.size_range:
            lines[entry.line(manifest, sizes.axis)].append((sizes, entry))
    for entry in new:
        if sizes := entry.size_range:
            # Where two ranges overlap, the one that yields is cut back.
            line, parts, kept = entry.line(manifest, sizes.axis), [sizes], []
            for own, other in lines[line]:
                if yields(other, entry):
                    kept += [(part, other) for part in own.without(sizes)]
                else:
                    parts = [rest for part in parts for rest in part.without(own)]
                    kept.append((own, other))
            lines[line] = kept + [(part, entry) for part in parts]
        elif entry.key not in singles or yields(singles[entry.key], entry):
            singles[entry.key] = entry
    ranges = (pair for line in sorted(lines, key=_line_place) for pair in sorted(lines[line], key=lambda p: p[0]))
    cut = (entry if sizes == entry.size_range else replace(entry, size_range=sizes) for sizes, entry in ranges)
    return (*(singles[key] for key in sorted(singles)), *cut)


def _with_model(old: Sequence[FittedModel], new: FittedModel) -> list[FittedModel]:
    """Return the selectors in the order that lookup tries them, once a new one has replaced those that yield to it."""

    def is_same(model: FittedModel) -> bool:
        return model.is_for(new.problem, new.region, new.sms)

    def yields(model: FittedModel) -> bool:
        return new.covers(model.problem, model.region, model.sms) and (model.partial or not new.partial)

    if any(map(is_same, old)):
        models = [new if is_same(model) else model for model in old]
    else:
        models = [new, *(model for model in old if not yields(model))]
    return sorted(models, key=lambda model: model.partial)


def _place(manifest: Manifest, entry: Entry) -> tuple[Any, ...]:
    """Return an entry's place in its table: single problems come first, and then the ranges, a line at a time."""
    if sizes := entry.size_range:
        return 1, _line_place(entry.line(manifest, sizes.axis)), sizes
    return 0, entry.key


def _line_place(line: EntryKey) -> tuple[EntryKey, int | str]:
    return line[1:], line[0]
