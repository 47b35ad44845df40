"""This module reads ranges of sizes, such as m=1..16384, in workloads and tables."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.expr.tree import Undefined
from kernelctl.spec.manifest.model import Manifest, Problem, describe
from kernelctl.spec.problem import read_problem

MAX_SIZE = 1 << 40
_RANGE = re.compile(r"([^.]*)\.\.(.*)", re.DOTALL)


@dataclass(frozen=True, order=True)
class SizeRange:
    """A `SizeRange` is the values of one size from `first` to `last`, both included."""

    axis: str
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first}..{self.last}"

    def without(self, other: "SizeRange") -> list["SizeRange"]:
        """Return the parts of this range that lie below and above the other."""
        below = replace(self, last=min(self.last, other.first - 1))
        above = replace(self, first=max(self.first, other.last + 1))
        return [part for part in (below, above) if part.first <= part.last]


SizeRegion = tuple[SizeRange, ...]  # ranges of several sizes, which stand for all their combinations


def as_written(problem: Problem, *ranges: SizeRange | None) -> dict[str, int | str]:
    """Return the problem as files and messages show it, with each range in place of its size."""
    return {**problem, **{each.axis: str(each) for each in ranges if each}}


def read_problem_or_range(
    manifest: Manifest, item: DocValue, at: int | None = None
) -> tuple[Problem, SizeRange | None]:
    """Return a problem, and the range of one of its sizes if it has one. That size is `at`, or else the last."""
    problem, ranges = read_problem_and_ranges(manifest, item, at)
    if len(ranges) > 1:
        raise item.error(f"only one size can be a range here, and both {ranges[0].axis} and {ranges[1].axis} are")
    return problem, next(iter(ranges), None)


def read_problem_and_ranges(manifest: Manifest, item: DocValue, at: int | None = None) -> tuple[Problem, SizeRegion]:
    """Return a problem and its ranges, in the manifest's order. Each range's size is `at`, or else its last."""
    values, ranges = dict(item.pairs()), []
    for typed, value in item.pairs().items():
        if isinstance(value, str) and (ends := _RANGE.fullmatch(value)) and (axis := match(typed, manifest.problem)):
            ranges.append(_read_range(manifest, axis, item.child(axis, value), ends[1], ends[2]))
            values[typed] = at or ranges[-1].last
    problem = read_problem(manifest, item.holding(values))
    for each in ranges:
        for name in manifest.lookup_sizes:
            default = manifest.problem[name].default
            if default and each.axis in default.node.variables and not match(name, values):
                raise item.error(f"{name} would vary with {each.axis}; give it a value")
    return problem, tuple(sorted(ranges, key=lambda each: manifest.lookup_sizes.index(each.axis)))


def _read_range(manifest: Manifest, axis: str, item: DocValue, *ends: str) -> SizeRange:
    if axis not in manifest.lookup_sizes:
        raise item.error(f"cannot be a range; the sizes that lookup goes by are {', '.join(manifest.lookup_sizes)}")
    with suppress(InputError):
        first, last = (item.holding(end).integer(1) for end in ends)
        if first <= last <= MAX_SIZE:
            return SizeRange(axis, first, last)
    raise item.expected("a range such as 1..4096, rising from at least 1 to at most 2^40")


def resized(manifest: Manifest, problem: Problem, axis: str, size: int) -> Problem:
    """Return the problem with one size changed. Sizes that lookup ignores follow it, if they are at their defaults."""
    new = {**problem, axis: size}
    for name, key in manifest.problem.items():
        try:
            if name != axis and key.default and not key.selects and key.default(dict(problem)) == problem[name]:
                value = key.default(dict(new))
                new[name] = int(value) if isinstance(value, bool) else value
        except Undefined as error:
            raise InputError(f"{manifest.name} {describe(new)}: the default of {name}: {error}") from None
    return new
