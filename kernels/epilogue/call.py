"""This module calls a GEMM with an epilogue, reading the form and type of each input off its tensor.

torch.compile traces it, with sizes that may be symbolic. The parser runs only in functions of constants.
"""

import re
from functools import lru_cache
from typing import Any

from kernelctl.errors import InputError
from kernelctl.files import KERNELS
from kernelctl.kernels.epilogue.language import HALVES, TYPES, Epilogue, Input, parse
from kernelctl.kernels.epilogue.specialize import spelled_out, standard_form, tensor_names
from kernelctl.pytorch.routing import constant_when_traced
from kernelctl.runtime.built_in_call import call_built_in
from kernelctl.runtime.interop import first_row, tensor_info
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tensor_info import dtype_name
from kernelctl.wording import counted

_Described = tuple[tuple[str, str, str | None], ...]  # each input's name, form and type
_Resolved = tuple[str, tuple[str, ...], tuple[str, ...]]


def run_fused(
    kernel: str, operands: dict[str, Any], text: str | None, inputs: dict[str, Any], out: Any, *options: Any
) -> Any:
    """Run a GEMM of the operands `a` and `b` with an epilogue. `options` are the stream, workspace and cap on SMs."""
    a, b = tensor_info(f"{kernel}: a", operands["a"]), tensor_info(f"{kernel}: b", operands["b"])
    dtype = dtype_name(a[2])
    product = ((*a[0][-2:-1], *b[0][-2:-1]), dtype if dtype in TYPES else "bf16")
    return run_product(kernel, operands, product, text, inputs, out, *options)


def run_product(
    kernel: str,
    operands: dict[str, Any],
    product: tuple[tuple[int, ...], str],
    text: str | None,
    inputs: dict[str, Any],
    out: Any,
    *options: Any,
) -> Any:
    """Run any GEMM with an epilogue. `product` is the shape and the type of what it gives with none."""
    if not isinstance(text, str):
        raise InputError(f"{kernel}: expected the text of an epilogue, for the inputs {', '.join(inputs) or '(none)'}")
    if len(product[0]) != 2:
        raise InputError(f"{kernel}: both operands must be matrices")
    (m, n), own_type = product
    gated = is_gated(text, inputs)
    stacked = _stacked_name(text) if gated else None
    described = [
        (name, *_describe(name, value, (m, n // 2 if gated and name != stacked else n), own_type, name == stacked))
        for name, value in inputs.items()
        if name != stacked or value is not None
    ]
    key, input_names, output_names = _resolve(kernel, text, tuple([each[:3] for each in described]))
    outs = [None] * len(output_names) if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
    if len(outs) != len(output_names):
        outputs = counted(len(output_names), "output")
        raise InputError(f"{kernel}: the epilogue has {outputs}, and `out` has {len(outs)}")
    values = [each[3] for each in described] + outs
    arguments = {**operands, **dict(zip(input_names + output_names, values, strict=True))}
    return call_built_in(kernel, key, arguments, *options)


@constant_when_traced
def uses(text: object, name: str) -> bool:
    """Return whether an epilogue has an input of this name."""
    return isinstance(text, str) and name in _parsed(text).inputs


def is_gated(text: object, inputs: dict[str, Any]) -> bool:
    """Return whether `gate` and `up` in an epilogue are the halves of the product, and not among a call's inputs."""
    return HALVES[0] not in inputs and HALVES[1] not in inputs and _has_halves(text)


@constant_when_traced
def _has_halves(text: object) -> bool:
    return isinstance(text, str) and _names_gate(text) and _parsed(text).is_gated


@lru_cache(maxsize=1024)
def _names_gate(text: str) -> bool:
    """Return whether a text could be gated. Any other is parsed only with its call's inputs, which may excuse it."""
    return bool(re.search(r"\bgate\b", spelled_out(text)))


@constant_when_traced
def _stacked_name(text: str) -> str | None:
    """Return the keyword of what is added to `gate` and `up`. It is `bias`, unless the text uses that itself."""
    epilogue = _parsed(text)
    return epilogue.stacked or (None if "bias" in epilogue.inputs else "bias")


@lru_cache(maxsize=1024)
def _parsed(text: str) -> Epilogue:
    return parse(spelled_out(text))


def _describe(
    name: str, value: Any, size: tuple[int, int], own_type: str, is_stacked: bool
) -> tuple[str, str | None, Any]:
    """Return an input's form, its type unless that is the GEMM's own, and the value to pass."""
    if not is_stacked and (isinstance(value, (int, float)) or type(value).__name__ in ("SymInt", "SymFloat")):
        return "scalar", None, value
    shape, _, library_type, _ = tensor_info(f"epilogue: »{name}«", value)
    if (dtype := dtype_name(library_type)) not in TYPES:
        raise InputError(f"epilogue: »{name}« must be a number, or a GPU tensor of {', '.join(TYPES)}")
    (m, n), other_type = size, None if dtype == own_type else dtype
    if is_stacked:
        if len(shape) != 1 or shape[0] != n:
            raise InputError(f"epilogue: »{name}« has shape {list(shape)}; expected {[n]}, with the gate's half first")
        return "stacked", other_type, value
    if len(shape) == 1 and shape[0] == n:
        return "row", other_type, value
    if len(shape) > 1:  # the kernel checks a batch's axis
        if shape[-2] == m and (shape[-1] == n or shape[-1] == 1):
            return "matrix" if shape[-1] == n else "column", other_type, value
        if shape[-2] == 1 and shape[-1] == n:
            return "row", other_type, first_row(value)
    raise InputError(
        f"epilogue: »{name}« has shape {list(shape)}, which does not broadcast; expected {[m, 1]} for a column, "
        f"{[n]} for a row, {[m, n]} for a matrix"
    )


@constant_when_traced
def _resolve(kernel: str, text: str, inputs: _Described) -> _Resolved:
    """Return the kernel's own text, its name for each of the caller's inputs in order, and its outputs' names."""
    return _resolve_once(kernel, text, inputs)


@lru_cache(maxsize=1024)
def _resolve_once(kernel: str, text: str, inputs: _Described) -> _Resolved:
    written = parse(spelled_out(text), {name: Input(form, dtype) for name, form, dtype in inputs})
    _, key, standard = standard_form(written.canonical)
    input_names, output_names = tensor_names(standard, load_manifest(KERNELS / kernel).document["tensors"])
    renamed = dict(zip(written.inputs, input_names, strict=True))
    return key, tuple(renamed[name] for name, _, _ in inputs), tuple(output_names)
