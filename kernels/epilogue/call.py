"""Calling a GEMM with an epilogue, whose inputs' forms and types are read off the tensors."""

from functools import lru_cache
from typing import Any

from kernelctl.errors import InputError
from kernelctl.files import KERNELS
from kernelctl.kernels.epilogue.language import TYPES, Input, parse
from kernelctl.kernels.epilogue.specialize import spelled_out, standard_form, tensor_names
from kernelctl.runtime.interop import tensor_info
from kernelctl.runtime.loading import built_in
from kernelctl.runtime.signature import dtype_name
from kernelctl.spec.manifest.reader import load_manifest


def run_fused(
    kernel: str, operands: dict[str, Any], text: str | None, inputs: dict[str, Any], out: Any, *options: Any
) -> Any:
    """For a GEMM of the operands `a` and `b`. `options` are the stream, the workspace and the cap on SMs."""
    a, b = tensor_info(operands["a"]), tensor_info(operands["b"])
    product = ((*a[0][-2:-1], *b[0][-2:-1]), dtype if (dtype := dtype_name(a[2])) in TYPES else "bf16")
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
    """`product` is the shape and the type of what the kernel gives with no epilogue."""
    if not isinstance(text, str):
        raise InputError(f"{kernel}: expected the text of an epilogue, for the inputs {', '.join(inputs) or '(none)'}")
    described = {name: _describe(name, value, *product) for name, value in inputs.items()}
    forms = tuple((name, each) for name, (each, _) in described.items())
    key, input_names, output_names = _resolve(kernel, text, forms)
    outs = [None] * len(output_names) if out is None else list(out) if isinstance(out, tuple | list) else [out]
    if len(outs) != len(output_names):
        raise InputError(f"{kernel}: the epilogue has {len(output_names)} output(s), and `out` has {len(outs)}")
    arguments = operands | {input_names[name]: value for name, (_, value) in described.items()}
    return built_in(kernel, key)._run(arguments | dict(zip(output_names, outs, strict=True)), *options)


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor_info(tensor)[0])


def uses(text: object, name: str) -> bool:
    """Whether the text has an input of that name."""
    return isinstance(text, str) and name in _inputs_of(text)


@lru_cache(maxsize=1024)
def _inputs_of(text: str) -> frozenset[str]:
    return frozenset(parse(spelled_out(text)).inputs)


def _describe(name: str, value: Any, size: tuple[int, ...], own_type: str) -> tuple[Input, Any]:
    if isinstance(value, int | float):
        return Input("scalar"), value
    shape, _, library_type, _ = tensor_info(value)
    if (dtype := dtype_name(library_type)) not in TYPES:
        raise InputError(f"epilogue: »{name}« must be a number, or a GPU tensor of {', '.join(TYPES)}")
    forms = {(*size[:1], 1): "column", size[1:]: "row", size: "matrix"}
    last = tuple(shape[-2:])  # the kernel checks a batch's axis
    if last not in forms and last == (1, *size[1:]) and hasattr(value, "__getitem__"):
        value, last = value[..., 0, :], size[1:]
    if last not in forms:
        options = ", ".join(f"{list(each)} for a {form}" for each, form in forms.items())
        raise InputError(f"epilogue: »{name}« has shape {list(shape)}, which does not broadcast; expected {options}")
    return Input(forms[last], None if dtype == own_type else dtype), value


@lru_cache(maxsize=1024)
def _resolve(kernel: str, text: str, inputs: tuple[tuple[str, Input], ...]) -> tuple[str, dict[str, str], list[str]]:
    """The kernel's text, its name for each of the caller's inputs, and its outputs."""
    written = parse(spelled_out(text), dict(inputs))
    _, key, standard = standard_form(written.canonical)
    input_names, output_names = tensor_names(standard, load_manifest(KERNELS / kernel).document["tensors"])
    return key, dict(zip(written.inputs, input_names, strict=True)), output_names
