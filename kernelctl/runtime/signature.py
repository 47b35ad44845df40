"""From the tensors of a call to its problem, checking them against the manifest on the way."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kernelctl.errors import InputError
from kernelctl.runtime.interop import TensorInfo, strides_of
from kernelctl.spec.document import DocValue
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.parser import stride_variable
from kernelctl.spec.expr.tree import Undefined
from kernelctl.spec.manifest.model import Manifest, Problem, Stride, Tensor
from kernelctl.spec.problem import FULL_ALIGNMENT, Layout, nominal_layouts, read_problem

_BY_COMMON_NAME = {dtype.common_name: dtype.name for dtype in DTYPES.values()}


def dtype_name(library_type: object) -> str:
    """`torch.bfloat16` and `bfloat16` are `bf16`; a type that kernelctl does not know keeps its own name."""
    name = str(library_type).removeprefix("torch.")
    return _BY_COMMON_NAME.get(name, name)


def common_device(kernel: str, forms: Mapping[str, TensorInfo]) -> int | None:
    devices = {name: form[3] for name, form in forms.items() if form[3] is not None}
    for name, device in devices.items():
        if device < 0:
            raise InputError(f"{kernel}: {name} is not on a GPU")
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise InputError(f"{kernel}: the tensors are on different GPUs: {places}")
    return next(iter(devices.values()), None)


def infer_problem(manifest: Manifest, forms: Mapping[str, TensorInfo], stated: Mapping[str, Any]) -> Problem:
    """A problem value that stands alone as an extent or an element type is read off the first tensor that has it."""
    values = dict(stated)
    for name, tensor in manifest.tensors.items():
        if name not in forms:
            continue
        shape, _, library_type, _ = forms[name]
        if len(shape) != len(tensor.shape):
            raise InputError(f"{manifest.name}: {name} must have shape {_declared(tensor)}, not {list(shape)}")
        for expr, extent in zip(tensor.shape, shape, strict=True):
            if expr.node.op == "var":
                values.setdefault(expr.node.value, extent)
        if tensor.dtype.node.op == "var":
            choices = manifest.problem[tensor.dtype.text].choices
            fitting = [choice for choice in choices if DTYPES[str(choice)].name == dtype_name(library_type)]
            if not fitting:
                allowed = " or ".join(map(str, choices))
                raise InputError(f"{manifest.name}: {name} must be {allowed}, not {dtype_name(library_type)}")
            values.setdefault(tensor.dtype.text, fitting[0])
    return read_problem(manifest, DocValue(_shown_by_strides(manifest, forms) | values, manifest.name))


def _shown_by_strides(manifest: Manifest, forms: Mapping[str, TensorInfo]) -> dict[str, Any]:
    scope = {
        stride_variable(name, axis): stride
        for name, tensor in manifest.tensors.items()
        for axis, stride in enumerate(strides_of(forms[name]) if name in forms else [0] * len(tensor.shape))
    }
    try:
        return {name: key.from_strides(scope) for name, key in manifest.problem.items() if key.from_strides}
    except Undefined as error:
        raise InputError(f"{manifest.name}: from_strides: {error}") from None


def check_tensors(
    manifest: Manifest, problem: Problem, forms: Mapping[str, TensorInfo], addresses: Mapping[str, int]
) -> dict[str, Layout]:
    """The layouts of all the problem's tensors. Outputs that were left out get the layout to allocate."""
    layouts = nominal_layouts(manifest, problem)
    for name, tensor in manifest.tensors.items():
        try:
            if name in forms and name in layouts:
                layouts[name] = actual_layout(tensor, layouts[name], forms[name], addresses[name])
            elif name in forms and tensor.when:
                raise InputError(f"is used only when {tensor.when.text}")
            elif name in layouts and tensor.role != "out":
                raise InputError("is missing")
        except InputError as error:
            raise InputError(f"{manifest.name}: {name} {error}") from None
    return layouts


def actual_layout(tensor: Tensor, nominal: Layout, form: TensorInfo, address: int) -> Layout:
    shape, given, library_type = form[0], strides_of(form), form[2]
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
    if tensor.role != "in" and layout.span < layout.count:
        raise InputError(f"is written, but with strides {list(given)} its elements overlap")
    if layout.align < (needed := max(tensor.align, nominal.dtype.size)):
        raise InputError(f"must be aligned to {needed} bytes, but is aligned to {layout.align}")
    return layout


def _declared(tensor: Tensor) -> str:
    return f"[{', '.join(expr.text for expr in tensor.shape)}]"
