"""This module chooses the problems at which a config is verified.

A size is ragged if it is a multiple of as little as the manifest allows. Missing bounds checks show there.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import TypeVar

from kernelctl.errors import InputError
from kernelctl.runtime.select.entry_group import RANGE_SLACK
from kernelctl.spec.expr.tree import nodes_of
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, ProblemKey
from kernelctl.spec.problem import Case, nominal_layouts
from kernelctl.spec.size_range import MAX_SIZE, resized
from kernelctl.tuner.verify.legal_cases import Box, can_run, has_ties, irregular, with_size, with_tied_sizes

T = TypeVar("T")
Items = tuple[tuple[str, T], ...]  # of a mapping, in a form that can be hashed

TINY, SMALL, MEDIUM = 7, 67, 261  # less than any tile, a little over one, and several
FALLBACK_REACH = 4  # a fallback serves any size, and is verified up to this many times the largest tuned one
MAX_MULTIPLE = 4096  # the largest number that a `require` is expected to ask for multiples of
MAX_CORNER_BYTES = 64 << 20  # of the case whose sizes are all large, which may be far larger than any that was tuned
MAX_SOUGHT_BYTES = 1 << 30  # of a case that is sought for a config which no tuned problem suits
LEAST_IGNORED_REACH = 5000  # of a size that lookup ignores; past the threads of a block, and its usual buffers
_RETREATS = 4  # how often a size that is illegal moves halfway back to the legal one


def free_sizes(manifest: Manifest) -> list[str]:
    """Return the sizes that are varied. The others follow them, are flags, or describe what an `inputs` hook makes."""
    extents = {
        each.node.value for tensor in manifest.tensors.values() for each in tensor.shape if each.node.op == "var"
    }

    def is_free(name: str, key: ProblemKey) -> bool:
        if key.selects or not key.default:
            return True
        return name in extents and not key.default.node.variables and not manifest.inputs

    return [name for name in manifest.sizes if is_free(name, manifest.problem[name])]


def served_box(manifest: Manifest, problems: Sequence[Problem]) -> Box:
    """Return the sizes that lookup gives a neighbour's config to, once these problems have entries.

    A size that lookup ignores has no limit, so it gets a reach like a fallback's.
    """
    box = {}
    for name in free_sizes(manifest):
        own = [max(int(problem[name]), 1) for problem in problems]
        if manifest.problem[name].selects:
            box[name] = int(-(-min(own) // RANGE_SLACK)), int(max(own) * RANGE_SLACK)
        else:
            box[name] = 1, max(max(own) * FALLBACK_REACH, LEAST_IGNORED_REACH)
    return box


def is_inside(problem: Problem, box: Box) -> bool:
    return all(least <= max(int(problem[name]), 1) <= most for name, (least, most) in box.items())


def near_winner(case: Case, config: Candidate, box: Box) -> list[Case]:
    """Return a ragged case below and one above a case that the config has won.

    They depend only on each size's power of two, so that the winners of similar problems share them.
    """
    floors = {name: 1 << (max(int(case.problem[name]), 1).bit_length() - 1) for name in box}
    above = {name: int(size * RANGE_SLACK) for name, size in floors.items()}
    return [ragged(case, config, sizes, box) for sizes in ({name: size - 1 for name, size in floors.items()}, above)]


def at_edges(case: Case, config: Candidate, box: Box, already: Iterable[Case] = ()) -> list[Case]:
    """Return the box's least case, one with each size at its greatest, and one with all of them large.

    A case is left out if one that is `already` checked comes as close.
    """
    least = {name: ends[0] for name, ends in box.items()}
    cases = [ragged(case, config, least, box)]
    for name, (_, most) in box.items():
        edge = ragged(case, config, {**least, name: most}, box)
        if all(int(other.problem[name]) < int(edge.problem[name]) for other in (*already, cases[0])):
            cases.append(edge)
    large = _large_corner(case.manifest, tuple(cases[0].problem.items()), tuple(box.items()))
    corner = ragged(case, config, large, box)
    if not any(all(int(other.problem[n]) >= int(corner.problem[n]) for n in box) for other in (*already, *cases)):
        cases.append(corner)
    return cases


def legal_case(starts: Sequence[Case], config: Candidate, box: Box) -> Case | None:
    """Return one of the cases, or one of other sizes or layouts, that the config can run, or None if none is found."""
    plain = (case for start in starts for case in _other_sizes(start, config, box) if can_run(case, config))
    others = (irregular(case, config) for start in starts for case in _other_sizes(start, config, box))
    return next(chain(plain, filter(None, others if _asks_about_layouts(config) else ())), None)


def for_fallback(start: Case, config: Candidate, box: Box) -> list[Case]:
    """Return ragged cases from tiny to far past the box. The config must be able to run `start`."""
    anywhere = dict.fromkeys(box, (1, MAX_SIZE))
    small = {name: min(SMALL, max(most, 3)) for name, (_, most) in box.items()}
    targets = [dict.fromkeys(box, TINY), {name: min(MEDIUM, max(most, 3)) for name, (_, most) in box.items()}]
    targets += [{**small, name: int(most / RANGE_SLACK * FALLBACK_REACH)} for name, (_, most) in box.items()]
    return [ragged(start, config, sizes, anywhere) for sizes in targets]


def ragged(case: Case, config: Candidate, targets: Mapping[str, int], box: Box) -> Case:
    """Return a case near the target sizes, as ragged as the config allows. The config must be able to run `case`."""
    taken: set[int] = set()
    for axis, target in targets.items():
        while target in taken and target > 2:  # equal sizes would hide a mix-up of two axes
            target -= 2
        taken.add(target)
        moved = _moved(case, config, axis, target, {axis: box[axis]})
        is_stuck = moved is case and has_ties(case.manifest, config.variant, axis)
        case = _moved(case, config, axis, target, box) if is_stuck else moved
    return case


def multiples_of_interest(size: int) -> tuple[int, ...]:
    """Return the numbers that a `require` which allows this size might ask for multiples of, the least first."""
    return _divisors(size or MAX_MULTIPLE)


def odd_multiples(step: int, target: int) -> tuple[int, int]:
    """Return the odd multiples of a step that are next below (or at) and next above a target."""
    below = (target // step - 1 | 1) * step
    return below, below + 2 * step


def _moved(case: Case, config: Candidate, axis: str, target: int, box: Box) -> Case:
    """Return the case with one size moved towards a target. Only the box's sizes may follow it."""
    size, (least, most) = int(case.problem[axis]), box[axis]
    target = min(max(target, least), most)
    tried = set()
    for _ in range(_RETREATS):
        for step in multiples_of_interest(size):
            for new in odd_multiples(step, target):
                if least <= new <= most and new not in tried:
                    tried.add(new)
                    if moved := case if new == size else with_tied_sizes(case, config, axis, new, box):
                        return moved
        target = (target + size) // 2
    return case


@lru_cache(maxsize=256)
def _large_corner(manifest: Manifest, problem: Items[int | str], box: Items[tuple[int, int]]) -> dict[str, int]:
    """Return the box's greatest sizes, all lowered alike until their tensors take at most MAX_CORNER_BYTES."""
    sizes = {name: most for name, (_, most) in box}
    while any(sizes[name] > least for name, (least, _) in box):
        corner: Problem = dict(problem)
        with suppress(InputError):
            for name, size in sizes.items():
                corner = resized(manifest, corner, name, size)
            if sum(layout.nbytes for layout in nominal_layouts(manifest, corner).values()) <= MAX_CORNER_BYTES:
                break
        sizes = {name: max(least, sizes[name] * 3 // 4) for name, (least, _) in box}
    return sizes


def _asks_about_layouts(config: Candidate) -> bool:
    variables = (name for rule in config.variant.require for name in rule.condition.node.variables)
    return any(name.startswith(("stride(", "align(")) for name in variables)


def _other_sizes(case: Case, config: Candidate, box: Box) -> Iterator[Case]:
    """Yield the case, and then others that a strict `require` may allow: rounder, smaller, at its bounds, or larger."""
    yield case
    steps = [1 << bits for bits in range(MAX_MULTIPLE.bit_length())]
    rows = [{name: -(-int(case.problem[name]) // step) * step for name in box} for step in steps]
    rows += [{name: step} for step in reversed(steps) for name in box] + [dict.fromkeys(box, step) for step in steps]
    of_steps, nodes = len(rows), nodes_of(rule.condition for rule in config.variant.require)
    constants = sorted({int(node.value) for node in nodes if node.op == "const" and node.kind == "int"})
    bounds = [size for constant in constants for size in (constant + 1, constant, constant - 1) if size > 0]
    for size in (*bounds, *(MAX_MULTIPLE << bits for bits in range(1, 17))):
        rows += [*({name: size} for name in box), dict.fromkeys(box, size)]
    for index, sizes in enumerate(rows):
        with suppress(InputError):
            moved = case
            for name, size in sizes.items():
                moved = with_size(moved, name, size)
            if index < of_steps or moved.nbytes <= MAX_SOUGHT_BYTES:
                yield moved


@lru_cache(maxsize=1024)
def _divisors(size: int) -> tuple[int, ...]:
    return tuple(step for step in range(1, min(size, MAX_MULTIPLE) + 1) if size % step == 0)
