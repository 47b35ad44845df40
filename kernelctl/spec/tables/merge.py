"""Adding winners to a table: which entry gives way to which, and in what order they are written."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelctl.files import locked, write_atomically
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.size_range import SizeRange
from kernelctl.spec.tables.table import Entry, Table, load_table
from kernelctl.spec.target import GpuModel


def merge_entries(
    manifest: Manifest, path: Path, gpu: GpuModel, entries: Iterable[Entry], batch_invariant: bool = False
) -> bool:
    """Add entries to a table, beside those of any other writer. Returns whether the file changed.

    `batch_invariant` marks the table, which then stays so.
    """
    with locked(path.parent):
        old = (
            load_table(manifest, path, keep_outdated=True)
            if path.exists()
            else Table(manifest.name, gpu, (), str(path))
        )
        merged = {entry.key: entry for entry in old.entries}
        for entry in entries:
            if entry.span:
                merged = {each.key: each for each in _with_range(manifest, merged.values(), entry, entry.span)}
            elif entry.key not in merged or merged[entry.key].yields_to(entry):
                merged[entry.key] = entry
        if merged == {entry.key: entry for entry in old.entries}:
            return False
        ordered = tuple(sorted(merged.values(), key=lambda entry: _place(manifest, entry)))
        header = old.gpu if any(entry.gpu == old.gpu for entry in ordered) else gpu
        table = Table(
            manifest.name, header, ordered, str(path), manifest.specializes, batch_invariant or old.batch_invariant
        )
        write_atomically(path, table.text().encode())
        return True


def _with_range(manifest: Manifest, entries: Iterable[Entry], new: Entry, span: SizeRange) -> Iterator[Entry]:
    """Where two ranges overlap, the one that yields is cut back."""
    parts, line = [span], new.line(manifest, span.axis)
    for old in entries:
        if not old.span or old.span.axis != span.axis or old.line(manifest, span.axis) != line:
            yield old
        elif old.yields_to(new):
            yield from (replace(old, span=part) for part in old.span.without(span))
        else:
            parts = [rest for part in parts for rest in part.without(old.span)]
            yield old
    yield from (replace(new, span=part) for part in parts)


def _place(manifest: Manifest, entry: Entry) -> tuple[Any, ...]:
    """Single problems come first, and then the ranges, a line at a time."""
    return (1, entry.line(manifest, entry.span.axis), entry.span) if entry.span else (0, entry.key)
