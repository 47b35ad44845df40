"""This module changes one size of a case, or its strides, and keeps it a case that a config can run."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

from kernelctl.errors import InputError
from kernelctl.spec.expr.tree import Expr, Scope, Undefined
from kernelctl.spec.manifest.model import Candidate, Manifest, Variant
from kernelctl.spec.padding import paddable, with_padding
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import resized

Box = Mapping[str, tuple[int, int]]  # the least and the greatest value of each size

PADDINGS = (16, 256, 1)  # in elements, in the order tried; the first keeps rows aligned for any vector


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
