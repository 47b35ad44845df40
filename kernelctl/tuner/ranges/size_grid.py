"""This module evaluates a manifest over a range of sizes: where each config competes, and where its time steps."""

import math
import random
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelctl.errors import InputError
from kernelctl.spec.expr.tree import Expr, Scope, cdiv, nodes_of, round_up
from kernelctl.spec.expr.vector_eval import evaluate
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, Rule, Variant, describe
from kernelctl.spec.plan import MAX_GRID
from kernelctl.spec.problem import Case, broken_rule
from kernelctl.spec.size_range import SizeRange, as_written, resized
from kernelctl.spec.target import GpuModel

GRID_BITS = 7  # every size up to 256, and then 128 for each doubling: the multiples of 32 from 4,096, say

Mask = NDArray[np.bool_]
Curve = NDArray[np.float64]


class SizeGrid:
    """A `SizeGrid` has points spread over a range. Each stands for the sizes above the one before, up to its own."""

    def __init__(self, manifest: Manifest, problem: Problem, size_range: SizeRange, gpu: GpuModel) -> None:
        self.manifest, self.size_range, self._problem, self._gpu = manifest, size_range, problem, gpu
        self.step = _common_step(manifest, size_range)
        every = [self.case(size) for size in _grid_sizes(size_range, self.step)]
        self.cases = [case for case in every if is_work(case)]
        if not self.cases:
            every[-1].check_contract()
            raise InputError(f"{every[-1]}: the outputs are empty over all of {size_range.axis}={size_range}")
        self.sizes = np.array([case.problem[size_range.axis] for case in self.cases])
        self._known: dict[tuple[object, ...], Any] = {}
        self._scope: Scope = {name: np.asarray(value) for name, value in self.cases[0].scope.items()}
        for name, value in self.cases[0].scope.items():
            if any(case.scope[name] != value for case in self.cases):
                self._scope[name] = np.array([case.scope[name] for case in self.cases])

    def __str__(self) -> str:
        return f"{self.manifest.name} {describe(as_written(self._problem, self.size_range))}"

    def case(self, size: int) -> Case:
        return Case.nominal(self.manifest, resized(self.manifest, self._problem, self.size_range.axis, size), self._gpu)

    def covered(self, first: int, last: int) -> SizeRange:
        """Return the sizes that a run of points stands for."""
        start = int(self.sizes[first - 1]) + 1 if first else self.size_range.first
        return SizeRange(
            self.size_range.axis, start, int(self.sizes[last]) if last + 1 < len(self.sizes) else self.size_range.last
        )

    def within(self, size_range: SizeRange) -> Mask:
        return (size_range.first <= self.sizes) & (self.sizes <= size_range.last)

    def untuned(self, tuned: Iterable[int], count: int) -> Iterator[Case]:
        """Yield a random case from each of `count` parts of the range, equal on a log scale, avoiding tuned points."""
        rng, (low, high) = random.Random(0), (math.log2(self.size_range.first), math.log2(self.size_range.last + 1))
        taken = {int(self.sizes[point]) for point in tuned}
        for part in range(count):
            for _ in range(20):
                size = int(2 ** (low + (high - low) * (part + rng.random()) / count)) // self.step * self.step
                if size >= self.size_range.first and size not in taken and is_work(case := self.case(size)):
                    taken.add(size)
                    yield case
                    break

    def log_spaced(self, per_doubling: int) -> list[int]:
        """Return the two ends, and points between at even ratios that include the powers of two."""
        levels = np.ceil(np.log2(self.sizes) * per_doubling - 1e-9)
        return sorted({0, *np.flatnonzero(np.diff(levels, append=math.inf)).tolist()})

    def masks(self, candidate: Candidate) -> tuple[Mask, Mask]:
        """Return where a config's `require` and its grids allow it, and where its `consider` holds."""
        scope = {**self._scope, **candidate.config}
        legal = self._all(candidate.variant.require, scope)
        for launch in candidate.variant.launches:
            is_skipped = ~self._holds(launch.when, scope) if launch.when else False
            for extent, limit in zip(launch.grid, MAX_GRID, strict=True):
                legal &= is_skipped | self._holds(extent, scope, limit)
        return legal, self._all(candidate.variant.consider, scope)

    def prior(self, candidate: Candidate, occupancy: int) -> Curve:
        """Return the log of a config's time, up to a constant, as far as arithmetic can tell.

        That is its `cost` or, with none, the padded work of a block times the waves of blocks.
        """
        scope, variant = {**self._scope, **candidate.config}, candidate.variant
        grids = [
            reduce(np.multiply, (self._values(extent, scope) for extent in each.grid)) for each in variant.launches
        ]
        if variant.cost:
            facts = {"occupancy": occupancy, "blocks": grids[0], **self.cases[0].rates()}
            times = self._values(variant.cost, scope | facts)
        else:
            blocks = np.maximum.reduce(grids).clip(1)
            times = self.padded(candidate) / blocks * -(-blocks // self._gpu.sms)
        return np.asarray(np.log(np.nan_to_num(times).clip(1e-9, 1e18)), float)

    def padded(self, candidate: Candidate) -> NDArray[np.int64]:
        """Return the sizes rounded up to whole tiles. A tile is whatever a grid divides the size by, rounding up."""
        scope, padded = {**self._scope, **candidate.config}, self.sizes
        for expr in _tiles(candidate.variant, self.size_range.axis):
            tile = np.maximum(self._values(expr, scope), 1)
            padded = np.maximum(padded, -(-self.sizes // tile) * tile)
        return padded

    def _all(self, rules: Iterable[Rule], scope: Scope) -> Mask:
        holds = np.ones(len(self.sizes), bool)
        for rule in rules:
            holds &= self._holds(rule.condition, scope)
        return holds

    def _holds(self, condition: Expr, scope: Scope, limit: int | None = None) -> Any:
        """Return where a condition holds, or where a value keeps to a limit. Configs share it where they can."""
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
    nodes = nodes_of(extent for launch in variant.launches for extent in launch.grid)
    divisions = (node.args for node in nodes if node.op in ("cdiv", "round_up"))
    return [Expr("", tile) for size, tile in divisions if (size.op, size.value) == ("var", axis)]


def _grid_sizes(size_range: SizeRange, step: int) -> Iterator[int]:
    size, last = round_up(size_range.first, step), size_range.last // step * step
    while size < last:
        yield size
        size = round_up(round_up(size + 1, 1 << max(size.bit_length() - 1 - GRID_BITS, 0)), step)
    yield last


def _common_step(manifest: Manifest, size_range: SizeRange) -> int:
    """Return the number that some configs ask for multiples of. Only those are tuned; lookup serves the others."""
    step = 1
    for rules, params in [(manifest.require, {}), *((v.require, v.params) for v in manifest.variants.values())]:
        for node in nodes_of(rule.condition for rule in rules):
            if node.op == "mod" and (node.args[0].op, node.args[0].value) == ("var", size_range.axis):
                by = node.args[1]
                values = [by.value] if by.op == "const" else params[by.value].values if by.value in params else []
                for wider in (math.lcm(step, value) for value in values if isinstance(value, int) and value):
                    step = wider if cdiv(size_range.first, wider) <= size_range.last // wider else step
    return step
