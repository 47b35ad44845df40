"""This module turns the keys that `define` is given into a manifest, and infers those that are left out."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelctl.api.signature_args import args_from_signature, only_entry
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import names_in
from kernelctl.spec.manifest.model import PLACEHOLDER
from kernelctl.spec.manifest.reader import OPTIONAL_KEYS, REQUIRED_KEYS
from kernelctl.spec.manifest.variant_reader import VARIANT_KEYS

VARIANT = "main"
# The relative error, and the error as a fraction of the output's root mean square, that each type is allowed. They
# leave room for a reference that rounds its intermediate values to the same type, and for another order of summation.
TOLERANCES = {
    "e5m2": (0.25, 2e-2),
    "e4m3": (0.125, 2e-2),
    "fp8": (0.125, 2e-2),
    "bf16": (1.6e-2, 1e-2),
    "f16": (2e-3, 2e-3),
    "tf32": (2e-3, 2e-3),
    "f32": (1e-4, 1e-4),
    "c64": (1e-4, 1e-4),
    "f64": (1e-10, 1e-10),
    "c128": (1e-10, 1e-10),
}
_NARROW_INPUTS = {"e5m2": "bf16", "e4m3": "bf16", "fp8": "bf16", "bf16": "bf16", "f16": "f16", "tf32": "tf32"}
_TENSOR = re.compile(r"\s*(\w+)\s+(\w+)\s*\[(.*)\]\s*", re.DOTALL)
_FLOAT_ARGUMENT = re.compile(r"\b(?:f16|bf16|f32|f64)\(\s*([A-Za-z_]\w*)\s*\)")
_KEYWORDS = {"if", "else", "and", "or", "not", "in"}


def kernel_name(keys: Mapping[str, Any]) -> str | None:
    """Return the name that was given, or else the entry's, without its namespaces and template arguments."""
    words = re.findall(r"[A-Za-z_]\w*", str(keys.get("name") or keys.get("entry", "")).partition("<")[0], re.ASCII)
    return words[-1][:64] if words else None


def complete_manifest(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the manifest for a mixture of a manifest's keys and a variant's. The latter go to every variant."""
    known = dict.fromkeys([*REQUIRED_KEYS, *OPTIONAL_KEYS, *VARIANT_KEYS])
    fields = DocValue(dict(keys), "define").fields(["tensors"], [key for key in known if key != "tensors"])
    shared = {key: item.value for key, item in fields.items() if key in VARIANT_KEYS}
    variants = {name: shared | item.pairs() for name, item in fields["variants"].named().items()} or {VARIANT: shared}
    tensors = dict(_declarations(fields["tensors"]))
    params = {name for each in variants.values() for name in DocValue(each.get("params"), "define", "params").named()}
    shapes = [name for _, _, shape in tensors.values() for name in names_in(DocValue(shape, "define"))]
    problem = dict(fields["problem"].pairs())
    problem = {name: "int" for name in shapes if name not in {*problem, *params, *_KEYWORDS}} | problem
    scalars = dict(fields["scalars"].pairs())

    for variant in variants.values():
        for launch in _launches(variant):
            if "entry" not in variant | launch:
                launch["entry"] = only_entry(variant | launch)
        _scope_params(variant)
        for launch in _launches(variant):
            if "args" not in variant | launch:
                launch["args"] = args_from_signature(
                    variant | launch, list(fields["tensors"].pairs()), [*problem, *scalars]
                )
            declared = {*problem, *scalars, *params, *fields["tensors"].pairs(), *(variant.get("let") or ())}
            floats = _FLOAT_ARGUMENT.findall(str((variant | launch)["args"]))
            scalars |= {name: "float" for name in floats if name not in declared}

    first = next(iter(variants.values()))
    document: dict[str, Any] = {
        "name": kernel_name(first | next(iter(_launches(first)), {})) or Path(first["source"]).stem,
        "problem": problem,
        "tensors": fields["tensors"].value,
        **({"scalars": scalars} if scalars else {}),
        "reference": {"trust": {}},
        "tolerance": {name: _tolerance(name, tensors, problem) for name in tensors if tensors[name][0] != "in"},
    }
    document |= {key: item.value for key, item in fields.items() if key not in (*shared, "problem", "scalars")}
    if isinstance(number := document["tolerance"], int | float):
        document["tolerance"] = {"relative": number, "of_scale": number}
    _share_requirements(document, variants, fields["require"])
    return {key: value for key, value in document.items() if key != "variants"} | {"variants": variants}


def _declarations(tensors: DocValue) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """Yield each tensor's name, with its role, type and shape. A malformed one is left to the manifest's reader."""
    for name, item in tensors.named().items():
        text = item.value.get("type") if isinstance(item.value, dict) else item.value
        if parts := _TENSOR.fullmatch(str(text)):
            yield name, (parts[1].lower(), parts[2], parts[3])


def _launches(variant: dict[str, Any]) -> list[dict[str, Any]]:
    listed = DocValue(variant.get("launches"), "define", "launches").elements()
    return [each.pairs() for each in listed] or [variant]


def _scope_params(variant: dict[str, Any]) -> None:
    """Make each param that an entry names a template argument only, since a macro would rewrite its declaration."""
    named = {name for launch in _launches(variant) for name in PLACEHOLDER.findall(str((variant | launch)["entry"]))}
    if params := variant.get("params"):
        variant["params"] = {
            name: {"values": values, "scope": "template"} if name in named and not isinstance(values, dict) else values
            for name, values in params.items()
        }


def _share_requirements(document: dict[str, Any], variants: Mapping[str, dict[str, Any]], given: DocValue) -> None:
    """Move the rules that mention only the problem from the variants to the manifest, where they bind callers."""

    def is_general(rule: Any) -> bool:
        condition = next(iter(rule), "") if isinstance(rule, dict) else rule
        return set(names_in(given.holding(condition))) <= {*document["problem"], *_KEYWORDS}

    rules = [each.value for each in given.elements()]
    if general := list(filter(is_general, rules)):
        document["require"] = general
        for variant in (each for each in variants.values() if each["require"] == given.value):
            variant["require"] = [rule for rule in rules if rule not in general]
            if not variant["require"]:
                del variant["require"]


def _tolerance(output: str, tensors: Mapping[str, tuple[str, str, str]], problem: Mapping[str, Any]) -> Any:
    """Return the tolerance of an output: its type's, or a 16-bit or FP8 input's if that is looser."""

    def bound(dtype: str, part: int, is_input: bool) -> float | str:
        """Return a number, or an expression if the type is a compile-time choice."""
        if dtype not in problem:
            name = _NARROW_INPUTS.get(dtype.lower(), "") if is_input else dtype.lower()
            return TOLERANCES.get(name, (0, 0))[part]
        choices = problem[dtype].get("type") if isinstance(problem[dtype], dict) else problem[dtype]
        *others, last = [str(each) for each in choices if each not in problem] or [""]
        branches = [f"{bound(each, part, is_input)} if {dtype} == '{each}' else " for each in others]
        return f"({''.join(branches)}{bound(last, part, is_input)})"

    def loosest(part: int) -> float | str:
        inputs = [bound(dtype, part, True) for role, dtype, _ in tensors.values() if role != "out" and dtype != own]
        bounds = [bound(own, part, False), *inputs]
        number = max((each for each in bounds if not isinstance(each, str)), default=0)
        expressions = list(dict.fromkeys(each for each in bounds if isinstance(each, str)))
        return f"max({number}, {', '.join(expressions)})" if expressions else number

    own = tensors[output][1]
    return {"relative": loosest(0), "of_scale": loosest(1)} if bound(own, 0, False) else "exact"
