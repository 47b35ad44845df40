"""This module finds the problems of a workload that no measured and verified entry covers."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator

from kernelctl.spec.entry import Entry, line_key
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.size_range import SizeRange
from kernelctl.spec.workload import Task

Key = tuple[int | str, ...]


class EntryIndex:
    """An `EntryIndex` says which sizes some entries serve, in a time that hardly depends on their number."""

    def __init__(self, manifest: Manifest, entries: Iterable[Entry]) -> None:
        self._manifest, self._entries = manifest, list(entries)
        self._keys = {entry.key for entry in self._entries}
        self._range_axes = sorted({entry.size_range.axis for entry in self._entries if entry.size_range})
        self._lines: dict[tuple[str, bool], dict[Key, list[SizeRange]]] = {}

    def touches(self, task: Task) -> bool:
        """Return whether an entry serves the task's problem, or any size of its range."""
        if task.size_range:
            return any(self._overlapping(task, task.size_range))
        points = (SizeRange(axis, int(task.problem[axis]), int(task.problem[axis])) for axis in self._range_axes)
        key = (*task.problem.values(), task.sms or 0)
        return key in self._keys or any(any(self._overlapping(task, point)) for point in points)

    def gaps(self, task: Task) -> list[SizeRange | None]:
        """Return the parts of the task's range that no entry serves. None stands for a task's single problem."""
        if not task.size_range:
            return [] if self.touches(task) else [None]
        gaps = [task.size_range]
        for served in self._overlapping(task, task.size_range):
            gaps[-1:] = gaps[-1].without(served)
        return list(gaps)

    def _overlapping(self, task: Task, sizes: SizeRange) -> Iterator[SizeRange]:
        """Yield the served ranges that overlap `sizes`, in order, with the task's other values held fixed."""
        line = line_key(self._manifest, task.problem, sizes.axis, task.sms)
        served = self._served_along(sizes.axis, ranges_only=task.size_range is None).get(line, [])
        for index in range(bisect_left(served, sizes.first, key=lambda each: each.last), len(served)):
            if served[index].first > sizes.last:
                break
            yield served[index]

    def _served_along(self, axis: str, ranges_only: bool) -> dict[Key, list[SizeRange]]:
        """Return the sorted, disjoint ranges of one size that are served, for each setting of the other values."""
        if (axis, ranges_only) not in self._lines:
            lines = self._lines[axis, ranges_only] = defaultdict[Key, list[SizeRange]](list)
            entries = [
                entry
                for entry in self._entries
                if not ranges_only or (entry.size_range and entry.size_range.axis == axis)
            ]
            for entry in sorted(entries, key=lambda entry: entry.bounds(axis)):
                served, (first, last) = lines[entry.line(self._manifest, axis)], entry.bounds(axis)
                if served and first <= served[-1].last + 1:
                    first, last = served[-1].first, max(last, served.pop().last)
                served.append(SizeRange(axis, first, last))
        return self._lines[axis, ranges_only]


def unmeasured(
    manifest: Manifest, entries: Iterable[Entry], tasks: Iterable[Task]
) -> Iterator[tuple[Task, SizeRange | None, str]]:
    """Yield each gap in a task, with the reason: its entry is `missing`, `estimated` or `unverified`."""
    by_status: dict[str, list[Entry]] = {"verified": [], "estimated": [], "unverified": []}
    for entry in entries:
        status = "estimated" if entry.estimated else "verified" if entry.checked == "reference" else "unverified"
        by_status[status].append(entry)
    indexes = {status: EntryIndex(manifest, group) for status, group in by_status.items()}
    for task in tasks:
        if gaps := indexes["verified"].gaps(task):
            reason = next((each for each in ("estimated", "unverified") if indexes[each].touches(task)), "missing")
            yield from ((task, gap, reason) for gap in gaps)
