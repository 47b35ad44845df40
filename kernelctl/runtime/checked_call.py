"""This module checks a call's tensors against the manifest, once for each shape and once for each set of buffers."""

import sys
from collections.abc import Mapping
from typing import Any

from kernelctl.device.context import context_for
from kernelctl.errors import InputError, unknown
from kernelctl.runtime import signature
from kernelctl.runtime.allocation import allocator
from kernelctl.runtime.interop import View, has_memory, is_read_only, is_torch, read, torch_stream_getter
from kernelctl.runtime.overlap import is_same_view, overlap
from kernelctl.runtime.prepared_call import PreparedCall
from kernelctl.spec import batching
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.problem import FULL_ALIGNMENT, Case, Layout
from kernelctl.spec.tensor_info import dtype_name


class CheckedCall:
    """A `CheckedCall` stands for all calls with the same shapes, strides, types and alignments, which are valid.

    It knows their problem, their device and how to allocate their outputs. Which config runs also depends on the
    stream, so that is left to the `PreparedCall`s.
    """

    def __init__(
        self, manifest: Manifest, arguments: Mapping[str, Any], views: Mapping[str, View], sms: int | None
    ) -> None:
        known = [*manifest.tensors, *manifest.scalars, *manifest.problem]
        for name in arguments.keys() - known:
            raise InputError(f"{manifest.name}: {unknown('argument', name, known)}")
        given = {name: value for name, value in arguments.items() if value is not None}
        tensors = {name: given[name] for name in views}
        infos = {name: view[1] for name, view in views.items()}
        batched = batching.with_batch_axes(manifest, infos)
        device = signature.common_device(manifest.name, batched)
        stated = signature.spelled(manifest, {name: given[name] for name in manifest.problem if name in given})
        problem = signature.infer_problem(manifest, batched, stated)
        layouts = signature.check_tensors(manifest, problem, batched, {name: view[0] for name, view in views.items()})

        self.context = context_for(device)
        self.case = Case(manifest, problem, layouts, self.context.card.gpu.capped(sms))
        self.case.check_contract()
        self.outputs = self.case.outputs
        self.allocators = {
            name: allocator(tensors.values(), self.context, batching.as_allocated(manifest, name, layouts[name], infos))
            for name in self.outputs
            if name not in tensors
        }
        from_torch = [name for name, value in tensors.items() if is_torch(value)]
        self.current_stream = torch_stream_getter() if from_torch else None
        self.versioned = [name for name in from_torch if name in self.outputs]  # autograd must learn of these writes
        self.increment_version: Any = sys.modules["torch"]._C._increment_version if from_torch else None
        self.prepared: dict[object, PreparedCall] = {}  # by the stream's green context, if it has one
        self._nbytes = {name: layouts[name].nbytes for name in tensors if layouts[name].count}

    def check_buffers(self, tensors: Mapping[str, Any], addresses: Mapping[str, int]) -> None:
        """Refuse a tensor that has no memory, and an output that is read-only or overlaps another tensor."""
        kernel, nbytes = self.case.manifest.name, self._nbytes
        for name, size in nbytes.items():
            if not has_memory(tensors[name], addresses[name], size):
                raise InputError(f"{kernel}: {name} has no memory behind it; its storage may have been freed")
        for output in nbytes.keys() & self.outputs:
            if is_read_only(tensors[output]):
                raise InputError(f"{kernel}: the output {output} is read-only; leave it out, and it is allocated")
            start = addresses[output]
            end = start + nbytes[output]
            for other, size in nbytes.items():
                if other != output and start - size < addresses[other] < end:
                    self._check_pair(output, other, addresses)

    def _check_pair(self, output: str, other: str, addresses: Mapping[str, int]) -> None:
        manifest, layouts = self.case.manifest, self.case.layouts
        pair = addresses[output], layouts[output], addresses[other], layouts[other]
        if other in manifest.tensors[output].may_alias:
            if not is_same_view(*pair) and overlap(*pair):
                raise InputError(
                    f"{manifest.name}: the output {output} overlaps {other}, which is allowed only if both have the "
                    "same address, type, shape and strides"
                )
        elif output not in manifest.tensors[other].may_alias and overlap(*pair):
            raise InputError(
                f"{manifest.name}: the output {output} overlaps {other}, and the manifest's `may_alias` does not allow "
                "that; give the output memory of its own"
            )

    def claim_workspace(
        self, prepared: PreparedCall, workspace: Any, addresses: Mapping[str, int], stream: int
    ) -> int | None:
        """Check the caller's own workspace, mark it as written and return its address, or None if none is needed."""
        if not (needed := prepared.workspace_bytes):
            return None
        address, (shape, strides, dtype, device), _ = read(f"{prepared.label}: the workspace", workspace, stream)
        is_vector = len(shape) == 1 and strides in (None, (1,)) and dtype_name(dtype) in DTYPES
        size = shape[0] * DTYPES[dtype_name(dtype)].size if is_vector else 0
        is_placed = device == self.context.ordinal and address % FULL_ALIGNMENT == 0
        if size < needed or not is_placed or not has_memory(workspace, address, needed):
            raise InputError(
                f"{prepared.label}: the workspace must be a contiguous vector of at least {needed} bytes on GPU "
                f"{self.context.ordinal}, aligned to {FULL_ALIGNMENT} bytes"
            )
        used = Layout(DTYPES["u8"], (needed,), (1,))
        for name, nbytes in self._nbytes.items():
            is_near = address - nbytes < addresses[name] < address + needed
            if is_near and overlap(address, used, addresses[name], self.case.layouts[name]):
                raise InputError(f"{prepared.label}: the workspace overlaps {name}")
        if is_torch(workspace):
            sys.modules["torch"]._C._increment_version((workspace,))
        return address
