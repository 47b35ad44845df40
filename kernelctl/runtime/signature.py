"""This module reads a call's problem off its tensors, and checks them against the manifest."""

import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kernelctl.errors import InputError
from kernelctl.runtime.overlap import overlaps_itself
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.expr.parser import stride_variable
from kernelctl.spec.expr.tree import Undefined
from kernelctl.spec.manifest.model import Manifest, Problem, Stride, Tensor
from kernelctl.spec.problem import FULL_ALIGNMENT, Layout, nominal_layouts, read_problem
from kernelctl.spec.tensor_info import TensorInfo, dtype_name, find_choice, strides_of


def spelled(manifest: Manifest, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a caller's problem values as a workload has them, with `bf16` for `torch.bfloat16`."""
    result = {}
    for name, value in values.items():
        key = match(name, manifest.problem)
        choice = find_choice(value, manifest.problem[key].choices) if key else None
        result[name] = choice if choice is not None else value if isinstance(value, int | float) else dtype_name(value)
    return result


def whole_scalar(manifest: Manifest, name: str, value: Any) -> int:
    """Return the value of an `int` or a `bool` scalar. One that the kernel's argument cannot hold is an error."""
    scalar = manifest.scalars[name]
    with suppress(TypeError, ValueError):
        # NumPy's bool is no index.
        number = operator.index(value.item() if hasattr(value, "item") else value)
        if number in scalar.allowed:
            return number
    span = f"a whole number from {scalar.allowed[0]} to {scalar.allowed[-1]}"
    raise InputError(
        f"{manifest.name}: {name} must be {'True or False' if scalar.kind == 'bool' else span}, not {value!r}"
    )


def common_device(kernel: str, infos: Mapping[str, TensorInfo]) -> int | None:
    """Return the ordinal of the GPU that all the tensors are on, or None if none of them tells."""
    devices = {name: info[3] for name, info in infos.items() if info[3] is not None}
    for name, device in devices.items():
        if device < 0:
            raise InputError(f"{kernel}: {name} is not on a GPU")
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise InputError(f"{kernel}: the tensors are on different GPUs: {places}")
    return next(iter(devices.values()), None)


def infer_problem(manifest: Manifest, infos: Mapping[str, TensorInfo], stated: Mapping[str, Any]) -> Problem:
    """Return a call's problem. A value that stands alone as an extent or a type comes from the first such tensor."""
    values = dict(stated)
    for name, tensor in manifest.tensors.items():
        if name not in infos:
            continue
        shape, _, library_type, _ = infos[name]
        if len(shape) != len(tensor.shape):
            raise InputError(f"{manifest.name}: {name} must have shape {_declared(tensor)}, not {list(shape)}")
        for expr, extent in zip(tensor.shape, shape, strict=True):
            if expr.node.op == "var":
                values.setdefault(expr.node.value, extent)
        if tensor.dtype.node.op == "var":
            choices = manifest.problem[tensor.dtype.text].choices
            if (choice := find_choice(dtype_name(library_type), choices)) is None:
                allowed = " or ".join(map(str, choices))
                raise InputError(f"{manifest.name}: {name} must be {allowed}, not {dtype_name(library_type)}")
            values.setdefault(tensor.dtype.text, choice)
    return read_problem(manifest, DocValue(_shown_by_strides(manifest, infos) | values, manifest.name))


def _shown_by_strides(manifest: Manifest, infos: Mapping[str, TensorInfo]) -> dict[str, Any]:
    scope = {
        stride_variable(name, axis): stride
        for name, tensor in manifest.tensors.items()
        for axis, stride in enumerate(strides_of(infos[name]) if name in infos else [0] * len(tensor.shape))
    }
    try:
        return {name: key.from_strides(scope) for name, key in manifest.problem.items() if key.from_strides}
    except Undefined as error:
        raise InputError(f"{manifest.name}: from_strides: {error}") from None


def check_tensors(
    manifest: Manifest, problem: Problem, infos: Mapping[str, TensorInfo], addresses: Mapping[str, int]
) -> dict[str, Layout]:
    """Return the layouts of all the problem's tensors. An output that was left out gets the layout to allocate."""
    layouts = nominal_layouts(manifest, problem)
    for name, tensor in manifest.tensors.items():
        try:
            if name in infos and name in layouts:
                layouts[name] = actual_layout(tensor, layouts[name], infos[name], addresses[name])
            elif name in infos and tensor.when:
                raise InputError(f"is used only when {tensor.when.text}")
            elif name in layouts and tensor.role != "out":
                raise InputError("is missing")
        except InputError as error:
            raise InputError(f"{manifest.name}: {name} {error}") from None
    return layouts


def actual_layout(tensor: Tensor, nominal: Layout, info: TensorInfo, address: int) -> Layout:
    """Return a tensor's layout, if the manifest allows it. An error lacks only the tensor's name."""
    shape, given, library_type = info[0], strides_of(info), info[2]
    if dtype_name(library_type) != nominal.dtype.name:
        raise InputError(f"must be {nominal.dtype.name}, not {dtype_name(library_type)}")
    if tuple(shape) != nominal.shape:
        raise InputError(f"must have shape {_declared(tensor)} = {list(nominal.shape)}, not {list(shape)}")
    if not nominal.count:
        return nominal
    # The stride of an axis of one element means nothing, and libraries disagree on it.
    strides = tuple(s if n > 1 else usual for s, n, usual in zip(given, shape, nominal.strides, strict=True))
    wanted = ["any" if rule.is_free else usual for rule, usual in zip(tensor.strides, nominal.strides, strict=True)]
    if any(stride < 0 or want not in (stride, "any") for stride, want in zip(strides, wanted, strict=True)):
        need = f"have strides [{', '.join(map(str, wanted))}]" if set(tensor.strides) != {Stride()} else "be contiguous"
        raise InputError(f"must {need}, but has strides {list(given)}")
    layout = replace(nominal, strides=strides, align=min(address & -address or FULL_ALIGNMENT, FULL_ALIGNMENT))
    if tensor.role != "in" and overlaps_itself(layout):
        raise InputError(f"is written, but with strides {list(given)} its elements overlap")
    if layout.align < (needed := max(tensor.align, nominal.dtype.size)):
        raise InputError(f"must be aligned to {needed} bytes, but is aligned to {layout.align}")
    return layout


def _declared(tensor: Tensor) -> str:
    return f"[{', '.join(expr.text for expr in tensor.shape)}]"
