"""This module draws random problems from a region, shaped as real ones are."""

import math
import random
from contextlib import suppress

from kernelctl.errors import InputError
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRange, SizeRegion
from kernelctl.tuner.ranges.size_grid import is_work
from kernelctl.tuner.verify.ragged_sizes import with_size

MAX_DRAWS = 2000  # for one problem that the manifest's rules allow
# What sizes are multiples of, and how often. A layer's sizes are nearly always round, and a batch may be anything.
_OF_A_LAYER = {128: 12, 256: 2, 1024: 2, 64: 3, 32: 1, 16: 1, 8: 1}
_OF_A_BATCH = {1: 12, 8: 1, 64: 2, 256: 1}


def draw_case(last: Case, region: SizeRegion, rng: random.Random) -> Case:
    """Return a case that the manifest allows, with each range's size uniform on a log scale, and then rounded."""
    batch_sizes = last.manifest.batch_sizes
    for _ in range(MAX_DRAWS):
        with suppress(InputError):
            case = last
            for each in region:
                is_batch = each.axis in batch_sizes if batch_sizes else rng.random() < 0.5
                case = with_size(case, each.axis, _draw_size(each, _OF_A_BATCH if is_batch else _OF_A_LAYER, rng))
            if is_work(case):
                return case
    last.check_contract()
    raise InputError(f"{last}: the manifest's `require` allows too few of the sizes in these ranges")


def _draw_size(sizes: SizeRange, multiples: dict[int, int], rng: random.Random) -> int:
    size = int(math.exp(rng.uniform(math.log(sizes.first), math.log(sizes.last + 1))))
    [step] = rng.choices(list(multiples), list(multiples.values()))
    while step > max(size // 2, 1):
        step //= 2
    rounded = round(size / step) * step
    return rounded if sizes.first <= rounded <= sizes.last else min(max(size, sizes.first), sizes.last)
