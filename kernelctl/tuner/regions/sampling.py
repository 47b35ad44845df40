"""This module draws random problems from a region, shaped as real ones are."""

import math
import random
from contextlib import suppress
from functools import lru_cache, reduce

from kernelctl.errors import InputError
from kernelctl.spec.expr.tree import cdiv, nodes_of
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRange, SizeRegion
from kernelctl.tuner.ranges.size_grid import is_work
from kernelctl.tuner.verify.legal_cases import with_size

MAX_DRAWS, REDRAWS = 3000, 30  # for one problem that the manifest's rules allow; with one size kept
MAX_COUNT = 256  # a range that ends by this counts things such as heads, which are no rounder than a batch
# What sizes are multiples of, and how often. A layer's sizes are nearly always round, and a batch may be anything.
_OF_A_LAYER = {128: 12, 256: 2, 1024: 2, 64: 3, 32: 1, 16: 1, 8: 1}
_OF_A_BATCH = {1: 12, 8: 1, 64: 2, 256: 1}


def draw_case(last: Case, region: SizeRegion, rng: random.Random) -> Case:
    """Return a case that the manifest allows, with each range's size uniform on a log scale, and then rounded."""
    batch_sizes = last.manifest.batch_sizes
    odd_steps = {each.axis: _odd_steps(last.manifest, each.axis) for each in region}

    def with_drawn(case: Case, sizes: SizeRange) -> Case:
        is_batch = sizes.axis in batch_sizes if batch_sizes else rng.random() < 0.5
        multiples = _OF_A_BATCH if is_batch or sizes.last <= MAX_COUNT else _OF_A_LAYER
        size = _draw_size(sizes, multiples, rng)
        if steps := odd_steps[sizes.axis]:
            step = math.lcm(*rng.sample(steps, rng.randint(1, len(steps))))
            size = min(max(round(size / step), cdiv(sizes.first, step)), sizes.last // step) * step
        return with_size(case, sizes.axis, max(size, sizes.first))

    # The narrowest range keeps its size for many draws. Otherwise a rule that another be its multiple would favour 1.
    narrowest, *others = sorted(region, key=lambda each: each.last / each.first)
    start = last
    for draw in range(MAX_DRAWS):
        with suppress(InputError):
            start = with_drawn(last, narrowest) if draw % REDRAWS == 0 else start
            if is_work(case := reduce(with_drawn, others, start)):
                return case
    last.check_contract()
    raise InputError(f"{last}: the manifest's `require` allows too few of the sizes in these ranges")


@lru_cache(maxsize=256)
def _odd_steps(manifest: Manifest, axis: str) -> list[int]:
    """Return what callers' sizes must be multiples of, if any of that is no power of two, which rounding would miss."""
    nodes = nodes_of(rule.condition for rule in manifest.require)
    remainders = (node.args for node in nodes if node.op == "mod")
    steps = {
        int(step.value) for size, step in remainders if axis in size.variables and step.op == "const" and step.value > 0
    }
    return sorted(steps) if any(step & (step - 1) for step in steps) else []


def _draw_size(sizes: SizeRange, multiples: dict[int, int], rng: random.Random) -> int:
    size = int(math.exp(rng.uniform(math.log(sizes.first), math.log(sizes.last + 1))))
    [step] = rng.choices(list(multiples), list(multiples.values()))
    while step > max(size // 2, 1):
        step //= 2
    rounded = round(size / step) * step
    return rounded if sizes.first <= rounded <= sizes.last else min(max(size, sizes.first), sizes.last)
