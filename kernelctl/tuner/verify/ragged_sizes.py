"""This module chooses the problems at which a config is verified.

A size is ragged if it is a multiple of as little as the manifest allows. Missing bounds checks show there.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import chain

from kernelctl.errors import InputError
from kernelctl.runtime.select.tables import RANGE_SLACK
from kernelctl.spec.expr.tree import Expr, Scope, Undefined
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, Rule, Variant
from kernelctl.spec.padding import paddable, with_padding
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case, broken_rule
from kernelctl.spec.size_range import MAX_SIZE, resized

Box = Mapping[str, tuple[int, int]]  # the least and the greatest value of each size

TINY, SMALL, MEDIUM = 7, 67, 261  # less than any tile, a little over one, and several
FALLBACK_REACH = 4  # a fallback serves any size, and is verified up to this many times the largest tuned one
MAX_MULTIPLE = 4096  # the largest number that a `require` is expected to ask for multiples of
PADDINGS = (16, 256, 1)  # in elements, in the order tried; the first keeps rows aligned for any vector
MAX_CORNER_BYTES = 64 << 20  # of the case whose sizes are all large, which may be far larger than any that was tuned
_RETREATS = 4  # how often a size that is illegal moves halfway back to the legal one


def free_sizes(manifest: Manifest) -> list[str]:
    """Return the sizes that are varied. The others follow them through their defaults."""
    return [name for name in manifest.sizes if manifest.problem[name].selects or not manifest.problem[name].default]


def served_box(manifest: Manifest, problems: Sequence[Problem]) -> Box:
    """Return the sizes that lookup gives a neighbour's config to, once these problems have entries."""
    sizes = {name: [max(int(problem[name]), 1) for problem in problems] for name in free_sizes(manifest)}
    return {name: (int(-(-min(own) // RANGE_SLACK)), int(max(own) * RANGE_SLACK)) for name, own in sizes.items()}


def is_inside(problem: Problem, box: Box) -> bool:
    return all(least <= max(int(problem[name]), 1) <= most for name, (least, most) in box.items())


def can_run(case: Case, config: Candidate) -> bool:
    """Return whether the case has work to do, which both the config and a trusted reference config may do."""
    reference = case.manifest.reference
    try:
        case.check_contract()
        for each in (config, reference) if isinstance(reference, Candidate) else (config,):
            make_plan(case, each)
    except (IllegalConfig, InputError):
        return False
    return not case.is_empty


def with_size(case: Case, axis: str, size: int) -> Case:
    moved = Case.nominal(case.manifest, resized(case.manifest, case.problem, axis, size), case.gpu)
    return with_padding(moved, case.padding) if case.padding else moved


def with_tied_sizes(case: Case, config: Candidate, axis: str, size: int, box: Box) -> Case | None:
    """Return a case with one size changed that the config can run, or None if none is found.

    Other sizes of the box follow it where a `require` ties them to it, as `m == n` or `k == 2 * n` does.
    """
    old = int(case.problem[axis])

    def repaired(moved: Case, fixed: set[str]) -> Case | None:
        scope = {**moved.scope, **config.config}
        broken = (rule for rule in (*case.manifest.require, *config.variant.require) if broken_rule((rule,), scope))
        if (rule := next(broken, None)) is None:
            return moved if can_run(moved, config) else None
        for name in (name for name in box if name in rule.condition.node.variables and name not in fixed):
            own, (least, most) = int(moved.problem[name]), box[name]
            for new in dict.fromkeys([*_solved(rule, name, scope), own * size // max(old, 1), own + size - old]):
                with suppress(InputError):
                    if least <= new <= most:
                        tied = with_size(moved, name, new)
                        holds = not broken_rule((rule,), {**tied.scope, **config.config})
                        if holds and (found := repaired(tied, fixed | {name})):
                            return found
        return None

    with suppress(InputError):
        return repaired(with_size(case, axis, size), {axis})
    return None


def padded(case: Case, config: Candidate) -> Case | None:
    """Return the case with its tensors as slices of wider ones, or None if the config cannot be judged on any.

    Each tensor gets another padding if it can, so that a mix-up of two strides shows. A CUDA reference need not
    take strides, so it vouches for none.
    """
    if isinstance(case.manifest.reference, Variant) or not (names := paddable(case)):
        return None
    for step in PADDINGS:
        apart = {name: step * (2 * index + 1) for index, name in enumerate(names)}
        for padding in (apart, dict.fromkeys(names, step), *({name: step} for name in names)):
            if can_run(wider := with_padding(case, padding), config):
                return wider
    return None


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
    corner = ragged(case, config, _large_corner(case, box), box)
    if not any(all(int(other.problem[n]) >= int(corner.problem[n]) for n in box) for other in (*already, *cases)):
        cases.append(corner)
    return cases


def legal_case(starts: Sequence[Case], config: Candidate, box: Box) -> Case | None:
    """Return one of the cases, or a rounder or a padded one, that the config can run, or None if none is found."""
    plain = (case for start in starts for case in _rounded_up(start, box) if can_run(case, config))
    wider = (padded(case, config) for start in starts for case in _rounded_up(start, box))
    return next(chain(plain, filter(None, wider)), None)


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
        case = _moved(case, config, axis, target, box) if moved is case else moved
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


def _solved(rule: Rule, name: str, scope: Scope) -> Iterator[int]:
    """Yield what a rule says that a size equals, in any of its comparisons."""
    nodes = [rule.condition.node]
    for node in nodes:
        nodes += node.args if node.op in ("let", "and", "or") else ()
        for side, other in (node.args, node.args[::-1]) if node.op == "eq" else ():
            if (side.op, side.value) == ("var", name):
                with suppress(Undefined):
                    yield int(Expr("", other)(dict(scope)))


def _large_corner(case: Case, box: Box) -> dict[str, int]:
    """Return the box's greatest sizes, all lowered alike until their tensors take at most MAX_CORNER_BYTES."""
    sizes = {name: most for name, (_, most) in box.items()}
    while any(sizes[name] > least for name, (least, _) in box.items()):
        with suppress(InputError):
            corner = reduce(lambda moved, name: with_size(moved, name, sizes[name]), sizes, case)
            if sum(layout.nbytes for layout in corner.layouts.values()) <= MAX_CORNER_BYTES:
                break
        sizes = {name: max(least, sizes[name] * 3 // 4) for name, (least, _) in box.items()}
    return sizes


def _rounded_up(case: Case, box: Box) -> Iterator[Case]:
    """Yield the case, and then others whose sizes are rounder or smaller, which a strict `require` may allow."""
    yield case
    steps = [1 << bits for bits in range(MAX_MULTIPLE.bit_length())]
    rows = [{name: -(-int(case.problem[name]) // step) * step for name in box} for step in steps]
    rows += [{name: step} for step in reversed(steps) for name in box] + [dict.fromkeys(box, step) for step in steps]
    for sizes in rows:
        with suppress(InputError):
            moved = case
            for name, size in sizes.items():
                moved = with_size(moved, name, size)
            yield moved


@lru_cache(maxsize=1024)
def _divisors(size: int) -> tuple[int, ...]:
    return tuple(step for step in range(1, min(size, MAX_MULTIPLE) + 1) if size % step == 0)
