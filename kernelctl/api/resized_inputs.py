"""This module derives inputs for other sizes from those that a caller gave for one problem.

Floats keep their values, and so their range and their signs. Integers may be indices, lengths or offsets into
anything, so they are kept within every size that they were within. An index out of range could end the CUDA context
in which the caller's reference runs.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from kernelctl.device import host_arrays
from kernelctl.device.host_arrays import Array
from kernelctl.spec.manifest.model import Manifest, Problem
from kernelctl.spec.problem import nominal_layouts

MIN_TOTAL = 4  # a last offset or a sum of counts that is less may equal some size by chance

Change = tuple[int, int]  # a size in the given problem, and in the new one


def resize_inputs(manifest: Manifest, given: Mapping[str, Array], old: Problem, new: Problem) -> dict[str, Array]:
    """Return the given inputs of the problem `old`, made to fit the problem `new`. Empty ones are left out."""
    before, after = nominal_layouts(manifest, old), nominal_layouts(manifest, new)
    axes = {name: list(zip(before[name].shape, after[name].shape, strict=True)) for name in before if name in after}
    sizes = {(int(old[name]), int(new[name])) for name in manifest.sizes}
    sizes |= {change for changes in axes.values() for change in _products(changes)}
    leading = {changes[0] for changes in axes.values() if changes}
    usable = {name: values for name, values in given.items() if name in after and values.size}

    resized, periods = {}, {}
    for name, values in usable.items():
        is_integer = values.dtype.kind in "iu" and after[name].count
        if is_integer and (special := _with_structure(values, after[name].shape, sizes, leading)) is not None:
            resized[name] = special
            if values.ndim == 1 and _is_distinct(values) and not _is_distinct(special):
                periods[axes[name][0]] = len(np.unique(special))
    for name, values in usable.items():
        if name not in resized:
            resized[name] = _resampled(values, axes[name], periods)
            if values.dtype.kind in "iu":
                resized[name] = _within(resized[name], values, _limit(int(values.max()), sizes))
            elif (
                values.size > 1
                and values.shape != after[name].shape
                and manifest.tensors[name].role == "in"
                and after[name].dtype.is_float
            ):
                resized[name] = _varied(resized[name]) if (values == values.flat[0]).all() else resized[name]
    return {name: host_arrays.rounded(values, after[name].dtype) for name, values in resized.items()}


def _products(changes: list[Change]) -> Iterator[Change]:
    """Yield each run of adjacent axes as one size, since a flat index may address it."""
    for first, last in itertools.combinations(range(len(changes) + 1), 2):
        olds, news = zip(*changes[first:last], strict=True)
        yield math.prod(olds), math.prod(news)


def _limit(top: int, sizes: set[Change]) -> int:
    """Return the greatest value that is under each size that `top` was under, and at most each that it equalled."""
    return max(min((new - (top < old) for old, new in sizes if top <= old), default=top), 0)


def _is_distinct(values: Array) -> bool:
    return len(np.unique(values)) == values.size


def _resampled(values: Array, axes: list[Change], periods: Mapping[Change, int]) -> Array:
    """Return values cut short or extended along each axis. The extension is drawn at random, so it has no pattern.

    Along an axis where distinct indices had to repeat, the values repeat with them, so that a scatter has one result.
    """
    for axis, (old, new) in sorted(enumerate(axes), key=lambda each: each[1][1] > each[1][0]):
        extension = np.random.default_rng(old).integers(0, old, max(new - old, 0))
        positions = np.concatenate([np.arange(min(old, new)), extension])
        values = values.take(positions[np.arange(new) % periods.get((old, new), max(new, 1))], axis)
    return values


def _within(values: Array, given: Array, limit: int) -> Array:
    """Return integers squeezed under a limit, in the same order. Negative ones, which often mean "none", stay."""
    if (top := int(given.max())) <= limit:
        return values
    low = min(int(given[given >= 0].min()), limit)
    squeezed = low + np.rint((values.astype(np.float64) - low) * (limit - low) / (top - low))
    return np.where(values < 0, values, squeezed.astype(np.int64))


def _varied(constant: Array) -> Array:
    """Return random values in place of a constant, such as a weight of ones, which would hide a wrong index."""
    rng, value = np.random.default_rng(0), float(constant.flat[0].real) if constant.size else 0
    return value * rng.uniform(0.5, 1, constant.shape) if value else rng.standard_normal(constant.shape)


def _with_structure(values: Array, shape: tuple[int, ...], sizes: set[Change], leading: set[Change]) -> Array | None:
    """Return new offsets, counts or distinct indices, if that is what the integers are, or else None."""
    top, count = int(values.max()), math.prod(shape)
    if values.size < 2 or values.min() < 0 or values.itemsize == 1:
        return None
    flat, rng = values.ravel().astype(np.int64), np.random.default_rng(0)
    is_sorted = bool((np.diff(flat) >= 0).all())
    if values.ndim == 1:
        if is_sorted and flat[0] == 0 and (end := _successor(top, sizes)) is not None:
            return _offsets(flat, count, end)
        if (total := _successor(int(flat.sum()), sizes - {(values.size, count)})) is not None:
            return np.diff(_offsets(np.concatenate([[0], flat.cumsum()]), count + 1, total))
    if not _is_distinct(values):
        in_order = _resampled(flat, [(values.size, count)], {}) if is_sorted else None
        return None if in_order is None else _within(np.sort(in_order), values, _limit(top, sizes)).reshape(shape)
    if top == values.size - 1 and not is_sorted:  # a permutation, of its own axis or of some tensor's rows
        sizes = {(values.size, count), *leading}
    bound = min(_limit(top, sizes) + 1, np.iinfo(values.dtype).max)
    drawn = rng.choice(bound, min(count, bound), replace=False)
    return np.resize(np.sort(drawn) if is_sorted else drawn, shape)


def _successor(size: int, sizes: set[Change]) -> int | None:
    """Return the new value of the size that had this one, or None if none had."""
    return min((new for old, new in sizes if old == size >= MIN_TOTAL), default=None)


def _offsets(given: Array, count: int, end: int) -> Array:
    """Return offsets that rise from 0 to `end`, in the same proportions as the given ones."""
    spread = np.interp(np.linspace(0, len(given) - 1, count), np.arange(len(given)), given)
    offsets: Array = np.rint(spread * end / max(int(given[-1]), 1)).astype(np.int64)
    return offsets
