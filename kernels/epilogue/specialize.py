"""From a GEMM's manifest and an epilogue's text to the manifest of the fused kernel."""

import re
from typing import Any

from kernelctl.files import digest
from kernelctl.kernels.epilogue.device_code import Inputs, Outputs, device_code
from kernelctl.kernels.epilogue.language import Epilogue, parse

PRESETS = {"bias_gelu": "bias: row; gelu_tanh(acc + bias)", "silu_mul_add": "silu(acc) * gate + residual"}
_BY_CANONICAL = {parse(text).canonical: name for name, text in PRESETS.items()}
_SHAPES = {"matrix": ("m, n", "any, 1"), "row": ("n", "1"), "column": ("m, 1", "any, any")}
_PEERS = {"bias_gelu": {"cublaslt": "cublaslt_bias_gelu"}, "silu_mul_add": {"cublas_then_inductor": "silu_mul_add"}}
_ROUNDING = {"bf16": "1 / 256", "f16": "1 / 2048", "f32": "0", "dtype": "1 / 256 if dtype == 'bf16' else 1 / 2048"}
# Every expression compiles its own cubins, so the tiles that seldom win are left out.
_WORTH_FUSING = (
    {"multicast <= 2 and TILE_N % 32 == 0 and TILE_N not in (160, 224)": "this seldom wins"},
    {"target != 'sm90'": "wgmma is faster on sm90"},
)


def standard_form(text: str) -> tuple[str, str, Epilogue]:
    """A short name, the text that tables store, and the epilogue with the names that its kernel takes."""
    canonical = parse(PRESETS.get(text.strip().lower(), text)).canonical
    if preset := _BY_CANONICAL.get(canonical):
        return preset, preset, parse(PRESETS[preset])
    return f"e{digest(canonical)[:8]}", canonical, parse(canonical)


def tensor_names(epilogue: Epilogue, plain: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Of the inputs and of the outputs, beside the `plain` tensors of the GEMM.

    The first output takes the GEMM's own store, and its name, if it has the GEMM's type.
    """
    types = [each.dtype for each in epilogue.outputs.values()]
    return (
        [f"epilogue_{name}" if name in plain else name for name in epilogue.inputs],
        [_own_output(plain) if index == 0 and not dtype else f"y{index}" for index, dtype in enumerate(types)],
    )


def specialize(text: str, manifest: dict[str, Any]) -> dict[str, Any]:
    name, key, epilogue = standard_form(text)
    own_type = "dtype" if "dtype" in manifest["problem"] else "bf16"
    own, (input_names, output_names) = _own_output(manifest["tensors"]), tensor_names(epilogue, manifest["tensors"])
    forms = [(each.form, each.dtype or own_type) for each in epilogue.inputs.values()]
    inputs = dict(zip(input_names, forms, strict=True))
    types = [each.dtype or own_type for each in epilogue.outputs.values()]
    outputs = dict(zip(output_names, types, strict=True))

    matrices = [dtype for form, dtype in inputs.values() if form == "matrix"] + types
    bytes_each = " + ".join(f"sizeof({_quoted(dtype)})" for dtype in matrices)
    expected = [f"struct({each}, scale({each}), marks({each}))" for each in outputs]
    # The reference gives each element the half-width of its interval as its scale.
    tolerance = {each: {"relative": _ROUNDING[dtype], "of_scale": 1} for each, dtype in outputs.items()}
    peers = _PEERS.get(name, {}) if manifest["name"] == "gemm" else {}
    reference = _fused(manifest["reference"], own, inputs, expected)
    variants = {each: _variant(each, plain, own, inputs, outputs) for each, plain in manifest["variants"].items()}
    if "cublas_then_inductor" in peers:
        manifest = manifest | {"peer_reference": reference | {"defines": reference["defines"] | {"ROUNDED_SUMS": 1}}}
    return manifest | {
        "name": name,
        "key": key,
        "headers": {"fused_expression.cuh": device_code(epilogue, inputs, outputs)},
        "tensors": _tensors(manifest["tensors"], inputs, outputs),
        "scalars": {each: "float" for each, (form, _) in inputs.items() if form == "scalar"},
        "work": manifest["work"] | {"bytes": f"{manifest['work']['bytes']} + m * n * ({bytes_each} - 2)"},
        "reference": reference,
        "tolerance": {own: "exact"} | tolerance,
        "peers": {peer: f"../epilogue/peers.py:{function}" for peer, function in peers.items()},
        "variants": variants,
    }


def _own_output(tensors: dict[str, Any]) -> str:
    return "d" if "d" in tensors else "y"


def _tensors(plain: dict[str, Any], inputs: Inputs, outputs: Outputs) -> dict[str, Any]:
    own = _own_output(plain)
    tensors = plain | ({} if own in outputs else {own: plain[own] | {"when": 0}})
    for name, (form, dtype) in inputs.items():
        if form != "scalar":
            tensors[name] = {"type": f"in {dtype}[{_SHAPES[form][0]}]", "strides": _SHAPES[form][1]}
    for name, dtype in outputs.items():
        tensors.setdefault(name, {"type": f"out {dtype}[m, n]", "strides": "any, 1"})
    return tensors


def _variant(name: str, plain: dict[str, Any], own: str, inputs: Inputs, outputs: Outputs) -> dict[str, Any]:
    variant = _fused(plain, own, inputs, [_argument(each, "matrix") for each in outputs])
    if name == "simt" or own == "y":  # this and the quantised GEMM go by elements, which may lie anywhere
        return variant
    forms = {each: form for each, (form, _) in inputs.items()} | {each: "matrix" for each in outputs if each != own}
    rules = ["n % 8 == 0", *(f"align({each}) >= 16" for each, form in forms.items() if form in ("matrix", "row"))]
    rules += [f"stride({each}, 0) % 8 == 0" for each, form in forms.items() if form == "matrix"]
    return variant | {
        "require": [*plain["require"], *({rule: "the epilogue's rows must be whole vectors"} for rule in rules)],
        "consider": [*plain["consider"], _WORTH_FUSING[name == "mma"]],
    }


def _fused(variant: dict[str, Any], own: str, inputs: Inputs, results: list[str]) -> dict[str, Any]:
    """Each launch that writes the GEMM's output gets one more argument, laid out as the generated `Expression` is."""
    members = ["i32(m)", "i32(n)", *(_argument(name, form) for name, (form, _) in inputs.items()), *results]

    def extended(launch: dict[str, Any]) -> dict[str, Any]:
        args = launch["args"] if isinstance(launch["args"], list) else [launch["args"]]
        return launch | {"args": [*args, f"struct({', '.join(members)})"]}

    fused = variant | {"defines": variant.get("defines", {}) | {"FUSED": 1}}
    if "launches" not in fused:
        return extended(fused)
    launches = [extended(each) if re.search(rf"\b{own}\b", str(each["args"])) else each for each in fused["launches"]]
    return fused | {"launches": launches}


def _argument(name: str, form: str) -> str:
    return f"f32({name})" if form == "scalar" else f"struct({name}, i64(stride({name}, 0)))"


def _quoted(dtype: str) -> str:
    return dtype if dtype == "dtype" else repr(dtype)
