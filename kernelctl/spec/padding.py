"""This module gives a case's tensors the strides of slices of wider ones, where the manifest lets callers do that."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Manifest, Problem, Tensor, describe
from kernelctl.spec.problem import Case, Layout, nominal_layouts

MAX_PADDING = 1 << 20


def paddable(case: Case) -> list[str]:
    """Return the tensors whose strides padding changes. Those that share a buffer with another are left out."""
    tensors = case.manifest.tensors
    shared = {name for own, tensor in tensors.items() if tensor.inside for name in (own, tensor.inside[0])}
    return [n for n, layout in case.layouts.items() if n not in shared and _padded(tensors[n], layout, 1) != layout]


def with_padding(case: Case, padding: Mapping[str, int]) -> Case:
    """Return the case with that many unused elements after each row of each of these tensors."""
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
    """Return the layout with larger strides for the axes outside the densest one, and outside every fixed one."""
    strides = list(layout.strides)
    outwards = sorted((axis for axis in reversed(range(len(strides))) if strides[axis]), key=strides.__getitem__)
    last_kept = max((place for place, axis in enumerate(outwards) if not tensor.strides[axis].is_free), default=0)
    for inner, axis in pairwise(outwards[last_kept:]):
        strides[axis] = max(strides[axis], strides[inner] * max(layout.shape[inner], 1)) + elements
    return replace(layout, strides=tuple(strides))
