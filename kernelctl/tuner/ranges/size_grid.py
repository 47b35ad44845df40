"""What a manifest says about a range of sizes: where each config competes, and where its time should step."""

import math
import random
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelctl.errors import InputError
from kernelctl.spec.expr.tree import Expr, Node, Scope, cdiv, round_up
from kernelctl.spec.expr.vector_eval import evaluate
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, Rule, Variant, describe
from kernelctl.spec.plan import MAX_GRID
from kernelctl.spec.problem import Case, broken_rule
from kernelctl.spec.size_range import SizeRange, as_written, resized
from kernelctl.spec.target import GpuModel
from kernelctl.tuner.cost.estimate import rates

MESH_BITS = 7  # every size up to 256, and then 128 for each doubling: the multiples of 32 from 4,096, say

Mask = NDArray[np.bool_]
Curve = NDArray[np.float64]


class SizeGrid:
    """A mesh of sizes over a range. Each point stands for the sizes after the point before it, up to its own."""

    def __init__(self, manifest: Manifest, problem: Problem, span: SizeRange, gpu: GpuModel) -> None:
        self.manifest, self.span, self._problem, self._gpu = manifest, span, problem, gpu
        self.step = _common_step(manifest, span)
        every = [self.case(size) for size in _mesh(span, self.step)]
        self.cases = [case for case in every if is_work(case)]
        if not self.cases:
            every[-1].check_contract()
            raise InputError(f"{every[-1]}: the outputs are empty over all of {span.axis}={span}")
        self.sizes = np.array([case.problem[span.axis] for case in self.cases])
        self._known: dict[tuple[object, ...], Any] = {}
        self._scope: Scope = {name: np.asarray(value) for name, value in self.cases[0].scope.items()}
        for name, value in self.cases[0].scope.items():
            if any(case.scope[name] != value for case in self.cases):
                self._scope[name] = np.array([case.scope[name] for case in self.cases])

    def __str__(self) -> str:
        return f"{self.manifest.name} {describe(as_written(self._problem, self.span))}"

    def case(self, size: int) -> Case:
        return Case.nominal(self.manifest, resized(self.manifest, self._problem, self.span.axis, size), self._gpu)

    def covered(self, first: int, last: int) -> SizeRange:
        """The sizes that a run of points stands for."""
        start = int(self.sizes[first - 1]) + 1 if first else self.span.first
        return SizeRange(self.span.axis, start, int(self.sizes[last]) if last + 1 < len(self.sizes) else self.span.last)

    def within(self, span: SizeRange) -> Mask:
        return (span.first <= self.sizes) & (self.sizes <= span.last)

    def untuned(self, tuned: Iterable[int], count: int) -> Iterator[Case]:
        """A random size from each of `count` equal parts of the range on a log scale, and none of those points."""
        rng, (low, high) = random.Random(0), (math.log2(self.span.first), math.log2(self.span.last + 1))
        taken = {int(self.sizes[point]) for point in tuned}
        for part in range(count):
            for _ in range(20):
                size = int(2 ** (low + (high - low) * (part + rng.random()) / count)) // self.step * self.step
                if size >= self.span.first and size not in taken and is_work(case := self.case(size)):
                    taken.add(size)
                    yield case
                    break

    def ladder(self, per_doubling: int) -> list[int]:
        """The two ends, and points between at even ratios that include the powers of two."""
        rungs = np.ceil(np.log2(self.sizes) * per_doubling - 1e-9)
        return sorted({0, *np.flatnonzero(np.diff(rungs, append=math.inf)).tolist()})

    def reach(self, candidate: Candidate) -> tuple[Mask, Mask]:
        """Where its `require` and its grids allow a config, and where its `consider` holds."""
        scope = {**self._scope, **candidate.config}
        legal = self._all(candidate.variant.require, scope)
        for launch in candidate.variant.launches:
            is_skipped = ~self._holds(launch.when, scope) if launch.when else False
            for extent, limit in zip(launch.grid, MAX_GRID, strict=True):
                legal &= is_skipped | self._holds(extent, scope, limit)
        return legal, self._all(candidate.variant.consider, scope)

    def prior(self, candidate: Candidate, occupancy: int) -> Curve:
        """The log of a config's time, up to a constant, as far as arithmetic can tell.

        That is its `cost` or, with none, the padded work of a block times the waves of blocks.
        """
        scope, variant = {**self._scope, **candidate.config}, candidate.variant
        grids = [
            reduce(np.multiply, (self._values(extent, scope) for extent in each.grid)) for each in variant.launches
        ]
        if variant.cost:
            facts = {"occupancy": occupancy, "blocks": grids[0], **rates(self.cases[0])}
            times = self._values(variant.cost, scope | facts)
        else:
            blocks = np.maximum.reduce(grids).clip(1)
            times = self.padded(candidate) / blocks * -(-blocks // self._gpu.sms)
        return np.asarray(np.log(np.nan_to_num(times).clip(1e-9, 1e18)), float)

    def padded(self, candidate: Candidate) -> NDArray[np.int64]:
        """The sizes in whole tiles, a tile being whatever the grids divide the size by and round up."""
        scope, padded = {**self._scope, **candidate.config}, self.sizes
        for expr in _tiles(candidate.variant, self.span.axis):
            tile = np.maximum(self._values(expr, scope), 1)
            padded = np.maximum(padded, -(-self.sizes // tile) * tile)
        return padded

    def _all(self, rules: Iterable[Rule], scope: Scope) -> Mask:
        holds = np.ones(len(self.sizes), bool)
        for rule in rules:
            holds &= self._holds(rule.condition, scope)
        return holds

    def _holds(self, condition: Expr, scope: Scope, limit: int | None = None) -> Any:
        """Or, with a limit, whether the value keeps to it. Configs that agree on its params share the answer."""
        key = (id(condition), limit, *(scope[name] for name in condition.node.variables if name not in self._scope))
        if key not in self._known:
            values = self._values(condition, scope)
            self._known[key] = values != 0 if limit is None else values <= limit
        return self._known[key]

    def _values(self, expr: Expr, scope: Scope) -> Any:
        with np.errstate(all="ignore"):
            return np.broadcast_to(evaluate(expr.node, scope), self.sizes.shape)


def is_work(case: Case) -> bool:
    return not case.is_empty and not broken_rule(case.manifest.require, case.scope)


@cache
def _tiles(variant: Variant, axis: str) -> list[Expr]:
    nodes = _nodes(extent for launch in variant.launches for extent in launch.grid)
    divisions = (node.args for node in nodes if node.op in ("cdiv", "round_up"))
    return [Expr("", tile) for size, tile in divisions if (size.op, size.value) == ("var", axis)]


def _mesh(span: SizeRange, step: int) -> Iterator[int]:
    size, last = round_up(span.first, step), span.last // step * step
    while size < last:
        yield size
        size = round_up(round_up(size + 1, 1 << max(size.bit_length() - 1 - MESH_BITS, 0)), step)
    yield last


def _common_step(manifest: Manifest, span: SizeRange) -> int:
    """If some configs ask for multiples of a number, only those are tuned. Between them, lookup finds what is legal."""
    step = 1
    for rules, params in [(manifest.require, {}), *((v.require, v.params) for v in manifest.variants.values())]:
        for node in _nodes(rule.condition for rule in rules):
            if node.op == "mod" and (node.args[0].op, node.args[0].value) == ("var", span.axis):
                by = node.args[1]
                values = [by.value] if by.op == "const" else params[by.value].values if by.value in params else []
                for wider in (math.lcm(step, value) for value in values if isinstance(value, int) and value):
                    step = wider if cdiv(span.first, wider) <= span.last // wider else step
    return step


def _nodes(exprs: Iterable[Expr]) -> Iterator[Node]:
    """Each part of the expressions, once."""
    seen, pending = set(), [expr.node for expr in exprs]
    while pending:
        if id(node := pending.pop()) not in seen:
            seen.add(id(node))
            pending += node.args
            yield node
