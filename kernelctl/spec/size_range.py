"""Ranges of one size, such as m=1..16384, in workloads and tables."""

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
    """Both ends are included."""

    axis: str
    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first}..{self.last}"

    def without(self, other: "SizeRange") -> list["SizeRange"]:
        below = replace(self, last=min(self.last, other.first - 1))
        above = replace(self, first=max(self.first, other.last + 1))
        return [part for part in (below, above) if part.first <= part.last]


def as_written(problem: Problem, span: SizeRange | None) -> dict[str, int | str]:
    """The problem as files and messages have it."""
    return {**problem, **({span.axis: str(span)} if span else {})}


def read_problem_or_range(
    manifest: Manifest, item: DocValue, at: int | None = None
) -> tuple[Problem, SizeRange | None]:
    """A problem of which one size may be a range. That size is then `at`, or else the range's last."""
    values, spans = dict(item.pairs()), []
    for typed, value in item.pairs().items():
        axis = match(typed, manifest.problem)
        if axis and isinstance(value, str) and (ends := _RANGE.fullmatch(value)):
            spans.append(_span(manifest, axis, item.child(axis, value), ends[1], ends[2]))
            values[typed] = at or spans[-1].last
    if len(spans) > 1:
        raise item.error(f"only one size can be a range, and both {spans[0].axis} and {spans[1].axis} are")
    problem = read_problem(manifest, item.holding(values))
    for span in spans:
        for name in manifest.selectors:
            default = manifest.problem[name].default
            if default and span.axis in default.node.variables and not match(name, values):
                raise item.error(f"{name} would vary with {span.axis}; give it a value")
    return problem, next(iter(spans), None)


def _span(manifest: Manifest, axis: str, item: DocValue, *ends: str) -> SizeRange:
    if axis not in manifest.selectors:
        raise item.error(f"cannot be a range; the sizes that lookup goes by are {', '.join(manifest.selectors)}")
    with suppress(InputError):
        first, last = (item.holding(end).integer(1) for end in ends)
        if first <= last <= MAX_SIZE:
            return SizeRange(axis, first, last)
    raise item.expected("a range such as 1..4096, rising from at least 1 to at most 2^40")


def resized(manifest: Manifest, problem: Problem, axis: str, size: int) -> Problem:
    """Values that lookup ignores, and that are at their defaults, follow the size."""
    new = {**problem, axis: size}
    for name, key in manifest.problem.items():
        try:
            if key.default and not key.selects and key.default(dict(problem)) == problem[name]:
                new[name] = key.default(dict(new))
        except Undefined as error:
            raise InputError(f"{manifest.name} {describe(new)}: the default of {name}: {error}") from None
    return new
