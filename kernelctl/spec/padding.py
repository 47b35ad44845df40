"""This module gives a case's tensors the strides of slices of wider ones, where the manifest lets callers do that."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Manifest, Problem, Tensor, describe
from kernelctl.spec.problem import Case, Layout, nominal_layouts

MAX_PADDING = 1 << 20


def paddable(case: Case) -> list[str]:
    """Return the tensors that may be padded, which are those that share no buffer with another."""
    tensors = case.manifest.tensors
    shared = {name for own, tensor in tensors.items() if tensor.inside for name in (own, tensor.inside[0])}
    return [name for name in case.layouts if name not in shared]


def padded_axes(case: Case, elements: int) -> set[tuple[str, int]]:
    """Return each tensor and axis along which this much padding moves some element."""
    found = set()
    for name in paddable(case):
        plain = case.layouts[name]
        strides = _padded(case.manifest.tensors[name], plain, elements).strides
        found |= {(name, axis) for axis, n in enumerate(plain.shape) if n > 1 and strides[axis] != plain.strides[axis]}
    return found


def with_padding(case: Case, padding: Mapping[str, int]) -> Case:
    """Return the case with that many unused elements after each row of each of these tensors.

    An odd number also leaves a gap after each element, if every stride is free. With 1, rules see the least alignment
    that callers may give, though the worker's buffers stay aligned.
    """
    layouts = nominal_layouts(case.manifest, case.problem)
    for name in padding.keys() & layouts.keys():
        layouts[name] = _padded(case.manifest.tensors[name], layouts[name], padding[name])
    return replace(case, layouts=layouts, padding=dict(padding))


def describe_padded(problem: Problem, padding: Mapping[str, int]) -> str:
    """Return a problem as `name=value` pairs, and which of its tensors are padded."""
    return describe(problem) + (f" with padded rows of {', '.join(padding)}" if padding else "")


def read_padding(manifest: Manifest, item: DocValue) -> dict[str, int]:
    """Return the padding of each tensor that a mapping names."""
    padding = {name: each.integer(1) for name, each in item.fields(optional=manifest.tensors, what="tensor").items()}
    if max(padding.values(), default=0) > MAX_PADDING:
        raise item.error(f"a row may be padded by at most {MAX_PADDING} elements")
    return padding


def _padded(tensor: Tensor, layout: Layout, elements: int) -> Layout:
    """Return the layout with larger strides for the axes that lie outside every fixed one."""
    strides = list(layout.strides)
    outwards = sorted((axis for axis in reversed(range(len(strides))) if strides[axis]), key=strides.__getitem__)
    fixed = [place for place, axis in enumerate(outwards) if not tensor.strides[axis].is_free]
    if outwards and not fixed:
        strides[outwards[0]] += elements % 2
    for inner, axis in pairwise(outwards[max(fixed, default=0) :]):
        strides[axis] = max(strides[axis], strides[inner] * max(layout.shape[inner], 1)) + elements
    align = max(tensor.align, layout.dtype.size) if elements == 1 else layout.align
    return replace(layout, strides=tuple(strides), align=align)
