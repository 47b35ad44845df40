"""This module passes each tensor that an op writes as its base tensor and its place in that.

Given a view to write, torch's compiler rebuilds it from its base. Versions 2.11 and 2.13 put it in the wrong place if
its offset is symbolic or the base has an offset of its own, as with `kv[1]` where `kv` is one layer of a pool. So the
compiler is only given bases, and the op makes its own views.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any


def split_views(tensors: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """Return the tensors' bases and places. A place is a rank, an offset plus one, a shape and strides."""
    bases, places = [], []
    for tensor in tensors:
        base = tensor._base if tensor._base is not None else getattr(tensor, "_inference_mode_base", None)
        base = base if base is not None and base.dtype == tensor.dtype else tensor
        # Inductor takes a bare symbolic storage_offset() for zero, but gets a sum right.
        end = tensor.storage_offset() - base.storage_offset() + 1
        bases.append(base)
        places += [tensor.dim(), end, *tensor.shape, *tensor.stride()]
    return bases, places


def rebuild_views(bases: Sequence[Any], places: Sequence[int]) -> list[Any]:
    """Return the views that `split_views` was given."""
    numbers, views = iter(places), []
    for base in bases:
        rank, end = islice(numbers, 2)
        shape, strides = (list(islice(numbers, rank)) for _ in range(2))
        views.append(base.as_strided(shape, strides, base.storage_offset() + end - 1))
    return views
