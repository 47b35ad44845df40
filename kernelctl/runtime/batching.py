"""Tensors whose first axis is a batch, which a Python call may leave out."""

from collections.abc import Mapping
from dataclasses import replace

from kernelctl.runtime.interop import TensorInfo, strides_of
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.problem import Layout


def with_batch_axes(manifest: Manifest, forms: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """A tensor without the axis, or an input with a batch of one, stands for every member of the others' batch."""
    sizes = _batch_sizes(manifest, forms)
    batch = next((size for size in sizes.values() if size != 1), 1)
    full = dict(forms)
    for name, form in forms.items():
        tensor, (shape, _, dtype, device) = manifest.tensors[name], form
        rest = len(tensor.shape) - 1
        if tensor.batched and (len(shape) == rest or (sizes.get(name) == 1 and tensor.role == "in")):
            skipped = len(shape) - rest
            full[name] = (batch, *shape[skipped:]), (0, *strides_of(form)[skipped:]), dtype, device
    return full


def as_allocated(manifest: Manifest, name: str, layout: Layout, forms: Mapping[str, TensorInfo]) -> Layout:
    """An output has the axis only if one of the caller's tensors has it."""
    if not manifest.tensors[name].batched or _batch_sizes(manifest, forms) or layout.shape[0] != 1:
        return layout
    return replace(layout, shape=layout.shape[1:], strides=layout.strides[1:])


def _batch_sizes(manifest: Manifest, forms: Mapping[str, TensorInfo]) -> dict[str, int]:
    tensors = manifest.tensors
    return {
        name: shape[0]
        for name, (shape, *_) in forms.items()
        if tensors[name].batched and len(shape) == len(tensors[name].shape)
    }
