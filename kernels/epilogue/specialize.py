"""This module makes a fused kernel's manifest from a GEMM's manifest and an epilogue's text."""

import re
from typing import Any

from kernelctl.errors import InputError, unknown
from kernelctl.files import digest
from kernelctl.kernels.epilogue.device_code import Inputs, Outputs, device_code
from kernelctl.kernels.epilogue.gated import gated_manifest
from kernelctl.kernels.epilogue.language import Epilogue, parse

_CLAMPED_GATE = "where(gate > 7, 7, gate)"  # unlike min and clamp, `where` keeps a NaN
_GATED = {f"gated_{name}": f"{name}(gate) * up" for name in ("silu", "gelu", "gelu_tanh")} | {
    "gated_relu2": "relu(gate) ** 2 * up",
    "gated_swiglu_oai": f"{_CLAMPED_GATE} * sigmoid(1.702 * {_CLAMPED_GATE})"
    " * (where(up > 7, 7, where(up < -7, -7, up)) + 1)",
}
_GATED |= {f"{name}_bias": f"bias: stacked; {text}" for name, text in _GATED.items()}
PRESETS = {"bias_gelu": "bias: row; gelu_tanh(acc + bias)", "silu_mul_add": "silu(acc) * gate + residual", **_GATED}
_BY_CANONICAL = {parse(text).canonical: name for name, text in PRESETS.items()}
# Each form's shape, with room for the outputs' width, and its strides.
_SHAPES = {"matrix": ("m, {}", "any, 1"), "row": ("{}", "1"), "column": ("m, 1", "any, any"), "stacked": ("n", "1")}
_PEERS = {"bias_gelu": {"cublaslt": "cublaslt_bias_gelu"}, "silu_mul_add": {"cublas_then_inductor": "silu_mul_add"}}
_PEERS |= {name: {"cublas_then_inductor": "gated"} for name in _GATED}
_ROUNDING = {"bf16": "1 / 256", "f16": "1 / 2048", "f32": "0"}
_STAGING = 4096  # bytes of shared memory for each warp, of which a patch of one matrix input takes 1024
# Every expression compiles its own cubins, so the tiles that seldom win are left out.
_WORTH_FUSING = {
    "wgmma": {"multicast <= 2 and TILE_N % 32 == 0 and TILE_N not in (160, 224)": "this seldom wins"},
    "mma": {"target != 'sm90'": "wgmma is faster on sm90"},
}


def spelled_out(text: str) -> str:
    """Return the expression that a preset's name stands for. Any other text stays as it is."""
    word = text.strip().lower()
    if re.fullmatch(r"gated_\w+", word) and word not in PRESETS:
        raise InputError(f"epilogue: {unknown('preset', word, _GATED)}")
    return PRESETS.get(word, text)


def standard_form(text: str) -> tuple[str, str, Epilogue]:
    """Return a short name, the text that tables store, and the epilogue with the names that its kernel takes."""
    canonical = parse(spelled_out(text)).canonical
    if preset := _BY_CANONICAL.get(canonical):
        return preset, preset, parse(PRESETS[preset])
    return f"e{digest(canonical)[:8]}", canonical, parse(canonical)


def tensor_names(epilogue: Epilogue, plain: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the kernel's names for the inputs and for the outputs, which join the `plain` tensors of the GEMM.

    The first output takes the GEMM's own store, and its name, if it has the GEMM's type.
    """
    types = [each.dtype for each in epilogue.outputs.values()]
    return (
        [f"epilogue_{name}" if name in plain else name for name in epilogue.inputs],
        [_own_output(plain) if index == 0 and not dtype else f"y{index}" for index, dtype in enumerate(types)],
    )


def specialize(text: str, manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest of the GEMM with this epilogue. This is the GEMMs' `specialize` hook."""
    name, key, epilogue = standard_form(text)
    manifest, columns = (gated_manifest(manifest), "n // 2") if epilogue.is_gated else (manifest, "n")
    own_type = "dtype" if "dtype" in manifest["problem"] else "bf16"
    own, (input_names, output_names) = _own_output(manifest["tensors"]), tensor_names(epilogue, manifest["tensors"])
    forms = [(each.form, each.dtype or own_type) for each in epilogue.inputs.values()]
    inputs = dict(zip(input_names, forms, strict=True))
    types = [each.dtype or own_type for each in epilogue.outputs.values()]
    outputs = dict(zip(output_names, types, strict=True))

    batched = "batch" in manifest["problem"]
    matrices = [dtype for form, dtype in inputs.values() if form == "matrix"] + types
    bytes_each = " + ".join(f"sizeof({_quoted(dtype)})" for dtype in matrices)
    extra_bytes = f"{'batch * ' if batched else ''}m * ({columns} * ({bytes_each}) - n * sizeof({_quoted(own_type)}))"
    forms_of = {each: form for each, (form, _) in inputs.items()} | dict.fromkeys(outputs, "matrix")
    strides = {each: _strides(each, form, batched) for each, form in forms_of.items() if form != "scalar"}
    operands = {each: _argument(each, strides.get(each)) for each in forms_of}
    given = ["i32(m)", f"i32({columns})", *(operands[each] for each in inputs)]
    expected = [f"struct({each}, scale({each}), marks({each}))" for each in outputs]
    # The reference gives each element the half-width of its interval as its scale.
    rounding = _ROUNDING | {"dtype": manifest["tolerance"]["relative"]}
    tolerance = {each: {"relative": rounding[dtype], "of_scale": 1} for each, dtype in outputs.items()}
    peers = _PEERS.get(name, {}) if manifest["name"] == "gemm" else {}
    reference = _fused(manifest["reference"], own, [*given, *expected])
    vectors = {each: strides[each] for each, form in forms_of.items() if form in ("matrix", "row") and each != own}
    rules = [f"align({each}) >= 16 and ({batch} | {row}) % 8 == 0" for each, (batch, row) in vectors.items()]
    rules = [f"{columns} % 8 == 0", *rules] if vectors or not epilogue.is_gated else []
    variants = {
        each: _variant(each, _fused(plain, own, [*given, *(operands[name] for name in outputs)]), own, rules)
        for each, plain in manifest["variants"].items()
    }
    if own == "d" and 1 <= sum(form == "matrix" and dtype != "f32" for form, dtype in forms) <= _STAGING // 1024:
        variants |= {each: _with_staging(variants[each]) for each in ("wgmma", "wgmma_stream_k")}
    manifest = {key: value for key, value in manifest.items() if key != "peer_reference"}
    if "cublas_then_inductor" in peers:
        manifest = manifest | {"peer_reference": reference | {"defines": reference["defines"] | {"ROUNDED_SUMS": 1}}}
    return manifest | {
        "name": name,
        "key": key,
        "headers": {"fused_expression.cuh": device_code(epilogue, inputs, outputs)},
        "tensors": _tensors(manifest["tensors"], inputs, outputs, batched, columns),
        "scalars": {each: "float" for each, (form, _) in inputs.items() if form == "scalar"},
        "work": manifest["work"] | {"bytes": f"{manifest['work']['bytes']} + {extra_bytes}"},
        "reference": reference,
        "tolerance": {own: "exact"} | tolerance,
        "peers": {peer: f"../epilogue/peers.py:{function}" for peer, function in peers.items()},
        "variants": variants,
    }


def _own_output(tensors: dict[str, Any]) -> str:
    return "d" if "d" in tensors else "y"


def _tensors(plain: dict[str, Any], inputs: Inputs, outputs: Outputs, batched: bool, columns: str) -> dict[str, Any]:
    def tensor(role: str, dtype: str, form: str) -> dict[str, Any]:
        shape, strides = (each.format(columns) for each in _SHAPES[form])
        if batched:
            return {"type": f"{role} {dtype}[batch, {shape}]", "strides": f"any, {strides}", "batched": True}
        return {"type": f"{role} {dtype}[{shape}]", "strides": strides}

    own = _own_output(plain)
    narrowed = plain[own] | {"type": plain[own]["type"].replace(", n]", f", {columns}]")}
    tensors = plain | {own: narrowed if own in outputs else narrowed | {"when": 0}}
    tensors |= {name: tensor("in", dtype, form) for name, (form, dtype) in inputs.items() if form != "scalar"}
    tensors |= {name: tensor("out", dtype, "matrix") for name, dtype in outputs.items() if name != own}
    # Each element of a matrix input is read before the same element of any output is written.
    matrices = [name for name, (form, _) in inputs.items() if form == "matrix"]
    return tensors | {name: tensors[name] | {"may_alias": matrices} for name in outputs}


def _variant(name: str, fused: dict[str, Any], own: str, rules: list[str]) -> dict[str, Any]:
    """Return a fused variant with the rules that its epilogue adds.

    `rules` are for the tensors that most variants read or write several elements at a time.
    """
    if name in ("simt", "gemv") or own == "y":  # these and the quantised GEMM go by elements, which may lie anywhere
        return fused
    required = ({rule: "the epilogue's rows must be whole vectors"} for rule in rules)
    worth_fusing = [rule for family, rule in _WORTH_FUSING.items() if name.startswith(family)]
    return fused | {"require": [*fused["require"], *required], "consider": [*fused["consider"], *worth_fusing]}


def _with_staging(variant: dict[str, Any]) -> dict[str, Any]:
    """Return a variant that passes matrix inputs through shared memory.

    A config does so only if its stages leave the room, so the plain GEMM's configs stay legal.
    """
    return variant | {
        "defines": variant["defines"] | {"STAGING": _STAGING},
        "let": variant["let"] | {"staging_bytes": f"{_STAGING} * warps"},
        "shared": "shared_bytes + (staging_bytes if shared_bytes + staging_bytes <= max_shared else 0)",
    }


def _fused(variant: dict[str, Any], own: str, members: list[str]) -> dict[str, Any]:
    """Return a variant whose launches that write the GEMM's output also take the generated `Expression` struct."""

    def extended(launch: dict[str, Any]) -> dict[str, Any]:
        args = launch["args"] if isinstance(launch["args"], list) else [launch["args"]]
        return launch | {"args": [*args, f"struct({', '.join(members)})"]}

    fused = variant | {"defines": variant.get("defines", {}) | {"FUSED": 1}}
    if "launches" not in fused:
        return extended(fused)
    launches = [extended(each) if re.search(rf"\b{own}\b", str(each["args"])) else each for each in fused["launches"]]
    return fused | {"launches": launches}


def _strides(name: str, form: str, batched: bool) -> tuple[str, str]:
    """Return the expressions for a tensor's batch stride and row stride."""
    row_stride = "0" if form in ("row", "stacked") else f"stride({name}, {int(batched)})"
    return f"stride({name}, 0)" if batched else "0", row_stride


def _argument(name: str, strides: tuple[str, str] | None) -> str:
    return f"struct({name}, i64({strides[0]}), i64({strides[1]}))" if strides else f"f32({name})"


def _quoted(dtype: str) -> str:
    return dtype if dtype == "dtype" else repr(dtype)
