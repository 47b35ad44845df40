"""This module decides whether strided tensors share memory, exactly, from their addresses and layouts alone."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernelctl.spec.problem import Layout

MAX_WORK = 100_000  # candidate solutions that NumPy tries; slices and transposes of one buffer take a handful


def overlap(first_address: int, first: Layout, second_address: int, second: Layout) -> bool:
    """Return whether two tensors share a byte. Interleaved views, such as column slices of one matrix, do not.

    Layouts that are too intricate to decide count as overlapping.
    """
    if first_address + first.nbytes <= second_address or second_address + second.nbytes <= first_address:
        return False
    try:
        return bool(np.shares_memory(_array(first_address, first), _array(second_address, second), MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_same_view(first_address: int, first: Layout, second_address: int, second: Layout) -> bool:
    """Return whether two tensors have one type and shape, and each element of one is that element of the other."""
    if (first_address, first.dtype.name, first.shape) != (second_address, second.dtype.name, second.shape):
        return False
    return all(n == 1 or a == b for n, a, b in zip(first.shape, first.strides, second.strides, strict=True))


def overlaps_itself(layout: Layout) -> bool:
    """Return whether two elements of a tensor have one address."""
    # Two such elements first differ on some axis, and can be moved together until one has index 0 there.
    start = layout.dtype.size
    for axis, (extent, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        inner = layout.shape[axis + 1 :]
        head = replace(layout, shape=inner, strides=layout.strides[axis + 1 :])
        tail = replace(layout, shape=(extent - 1, *inner), strides=layout.strides[axis:])
        if extent > 1 and overlap(start, head, start + stride * layout.dtype.size, tail):
            return True
    return False


def _array(address: int, layout: Layout) -> Any:
    """Return a NumPy array that describes the memory. It is never read."""
    size = layout.dtype.size
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{size}",
        "shape": layout.shape,
        "strides": tuple(stride * size for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
