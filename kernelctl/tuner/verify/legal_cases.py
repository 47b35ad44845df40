"""This module changes one size of a case, or its strides, and keeps it a case that a config can run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from kernelctl.errors import InputError
from kernelctl.spec.expr.tree import Expr, Scope, Undefined
from kernelctl.spec.manifest.model import Candidate, Manifest, Variant
from kernelctl.spec.padding import paddable, padded_axes, with_padding
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import resized

Box = Mapping[str, tuple[int, int]]  # the least and the greatest value of each size

ALIGNED_PADDINGS = (16, 256)  # in elements, in the order tried; they keep rows aligned for any vector
ODD_PADDING = 3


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

    Other sizes of the box follow it where a `require` ties them to it, as `m == n` or `k % n == 0` does.
    """
    old = int(case.problem[axis])

    def followers(moved: Case, fixed: set[str]) -> Iterator[tuple[str, int]]:
        """Yield the sizes and values that may mend a broken equation: its solution, or the same ratio or step."""
        scope = {**moved.scope, **config.config}
        for tie in _ties(case.manifest, config.variant):
            names = [name for name in box if name in tie.node.variables and name not in fixed]
            for name in names if names and tie.node.variables & fixed and not tie(scope) else ():
                own, (least, most) = int(moved.problem[name]), box[name]
                values = dict.fromkeys([*_solutions(tie, name, scope), own * size // max(old, 1), own + size - old])
                yield from ((name, new) for new in values if least <= new <= most)

    def mended(start: Case, name: str, new: int, fixed: set[str]) -> Case | None:
        with suppress(InputError, Undefined):
            if can_run(moved := with_size(start, name, new), config):
                return moved
            found = (mended(moved, other, value, fixed | {other}) for other, value in followers(moved, fixed))
            return next(filter(None, found), None)
        return None

    return mended(case, axis, size, {axis})


def has_ties(manifest: Manifest, variant: Variant, axis: str) -> bool:
    """Return whether a `require` has an equation of this size and another."""
    return any(axis in tie.node.variables for tie in _ties(manifest, variant))


def padded_cases(case: Case, config: Candidate) -> list[Case]:
    """Return the case with its tensors as slices of wider ones, and with gaps between elements where those may be.

    There are none for strides that the rules fix. Each tensor gets another padding if it can, so that a mix-up of two
    strides shows.
    """
    in_rows = padded_axes(case, ALIGNED_PADDINGS[0])
    spread = padded_axes(case, ODD_PADDING) - in_rows
    found = [_first_legal(case, config, in_rows, ALIGNED_PADDINGS), _first_legal(case, config, spread, [ODD_PADDING])]
    return list(filter(None, found))


def irregular(case: Case, config: Candidate) -> Case | None:
    """Return the case with strides or alignments that the config can run, or None if none are found."""
    names = paddable(case) if can_judge_padding(case.manifest) else []
    paddings = (dict.fromkeys(own, step) for step in (*ALIGNED_PADDINGS, 1) for own in (names, *zip(names)) if own)
    return next((each for padding in paddings if can_run(each := with_padding(case, padding), config)), None)


def can_judge_padding(manifest: Manifest) -> bool:
    """Return whether the reference holds for any strides. A CUDA reference need not take them."""
    return not isinstance(manifest.reference, Variant)


def _first_legal(case: Case, config: Candidate, axes: set[tuple[str, int]], steps: Iterable[int]) -> Case | None:
    """Return the case with as many of these axes' tensors padded as the config allows, or None if it allows none."""
    names, best = sorted({name for name, _ in axes}), dict[str, int]()
    for step in steps:
        apart, each_alone = {name: step * (2 * index + 1) for index, name in enumerate(names)}, dict[str, int]()
        for name in names:
            if can_run(with_padding(case, each_alone | {name: apart[name]}), config):
                each_alone[name] = apart[name]
        alike = dict.fromkeys(names, step)
        best = max(best, each_alone, alike if can_run(with_padding(case, alike), config) else {}, key=len)
        if len(best) == len(names):
            break
    return with_padding(case, best) if best else None


@lru_cache(maxsize=256)
def _ties(manifest: Manifest, variant: Variant) -> list[Expr]:
    """Return the equations in the `require` rules that have several sizes."""
    nodes = [rule.condition.node for rule in (*manifest.require, *variant.require)]
    for node in nodes:
        nodes += node.args if node.op in ("let", "and", "or") else ()
    return [Expr("", node) for node in nodes if node.op == "eq" and len(node.variables & {*manifest.sizes}) > 1]


def _solutions(tie: Expr, name: str, scope: Scope) -> Iterator[int]:
    """Yield the value of an equation's other side, if one side is this size alone."""
    for side, other in (tie.node.args, tie.node.args[::-1]):
        if (side.op, side.value) == ("var", name):
            yield int(Expr("", other)(scope))
