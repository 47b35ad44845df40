"""This module handles tensors whose first axis is a batch, which a Python call may leave out."""

from collections.abc import Mapping
from dataclasses import replace

from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.problem import Layout
from kernelctl.spec.tensor_info import TensorInfo, strides_of


def with_batch_axes(manifest: Manifest, infos: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Return the tensors of a call, each with its batch axis.

    A tensor without the axis, or an input with a batch of one, is repeated over the others' batch by a stride of zero.
    """
    sizes = _batch_sizes(manifest, infos)
    batch = next((size for size in sizes.values() if size != 1), 1)
    full = dict(infos)
    for name, info in infos.items():
        tensor, (shape, _, dtype, device) = manifest.tensors[name], info
        rest = len(tensor.shape) - 1
        if tensor.batched and (len(shape) == rest or (sizes.get(name) == 1 and tensor.role == "in")):
            skipped = len(shape) - rest
            full[name] = (batch, *shape[skipped:]), (0, *strides_of(info)[skipped:]), dtype, device
    return full


def as_allocated(manifest: Manifest, name: str, layout: Layout, infos: Mapping[str, TensorInfo]) -> Layout:
    """Return the layout to allocate for an output. It has the batch axis only if one of the caller's tensors has."""
    if not manifest.tensors[name].batched or _batch_sizes(manifest, infos) or layout.shape[0] != 1:
        return layout
    return replace(layout, shape=layout.shape[1:], strides=layout.strides[1:])


def _batch_sizes(manifest: Manifest, infos: Mapping[str, TensorInfo]) -> dict[str, int]:
    tensors = manifest.tensors
    return {
        name: shape[0]
        for name, (shape, *_) in infos.items()
        if tensors[name].batched and len(shape) == len(tensors[name].shape)
    }
