"""This module changes a GEMM's manifest so that each tile has both halves of a stacked weight. See gated.yaml."""

from pathlib import Path
from typing import Any

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue


def gated_manifest(plain: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest with the loads, stores and rules that a gated epilogue needs."""
    kernels = DocValue.read(Path(__file__).with_name("gated.yaml")).value
    if plain["name"] not in kernels:
        raise InputError(f"epilogue: `gate` and `up` are for {', '.join(kernels)}, and not for {plain['name']}")
    everywhere = {"defines": {"FUSED_GATED": 1}}
    common = {
        "require": [{"n % 2 == 0": "a gated epilogue needs a weight with two equal halves"}],
        "reference": everywhere,
        "variants": dict.fromkeys(plain["variants"], everywhere),
    }
    own = kernels[plain["name"]]
    variants = own.get("variants", {})
    variants = {name: variants[each] if isinstance(each, str) else each for name, each in variants.items()}
    return _merged(_merged(plain, common), own | {"variants": variants})


def _merged(plain: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return a mapping with changes made to it: mappings are merged, rules are added, and the rest is replaced."""
    result = dict(plain)
    if dropped := changes.get("without"):
        result["require"] = [rule for rule in plain["require"] if next(iter(rule.values())) not in dropped]
    for key, value in changes.items():
        if key == "require":
            result[key] = [*result[key], *value]
        elif key != "without":
            result[key] = _merged(plain.get(key, {}), value) if isinstance(value, dict) else value
    return result
