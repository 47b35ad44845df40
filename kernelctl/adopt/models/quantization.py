"""This module reads how a model's weights are quantised from its config's `quantization_config`."""

from typing import NamedTuple

from kernelctl.adopt.models.config import HuggingFaceConfig

BLOCK = 128  # the side of a block of FP8 scales, and the multiple that packed rows are padded to


class UnsupportedLayer(Exception):
    """This is raised, with the reason, for a layer that no built-in kernel runs."""


class WeightFormat(NamedTuple):
    """A `WeightFormat` is how a layer's weights are stored."""

    kind: str  # plain, block_fp8, channel_fp8, w8a8_int8, integer, exl2 or mxfp4
    bits: int = 16
    group: int = BLOCK  # the rows of a packed block that share a scale
    zeros: bool = False
    permuted: bool = False


def _method(settings: HuggingFaceConfig) -> str:
    """Return the name of the quantisation, or "" for none. ModelOpt names an algorithm, and may nest it."""
    for key in ("quant_method", "quant_algo", "quantization.quant_algo"):
        if key in settings:
            name = settings[key].text().lower()
            return name if key == "quant_method" else f"modelopt {name}"
    return "unnamed" if settings.item.value else ""


def weight_format(settings: HuggingFaceConfig, of_experts: bool) -> WeightFormat:
    """Return the format of the experts' weights or of other layers', or raise UnsupportedLayer."""
    method = _method(settings)
    if not method or (method == "mxfp4" and not of_experts):
        return WeightFormat("plain")
    if method == "mxfp4":
        return WeightFormat("mxfp4")
    if method == "fp8":
        return _fp8([each.integer() for each in settings["weight_block_size"].elements()])
    if method == "exl2":
        return WeightFormat("exl2", group=32, permuted=True)
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method not in ("gptq", "awq"):
        raise UnsupportedLayer(f"no built-in kernel reads the quantisation {method!r}")
    if method == "awq" and "version" in settings and settings["version"].text().lower() != "gemm":
        raise UnsupportedLayer("only AWQ's gemm layout can be read")
    width = settings["bits"]
    bits = width.holding(width.integer()).choice((2, 3, 4, 8) if method == "gptq" else (4,), "width")
    zeros = settings.flag("zero_point", True) if method == "awq" else not settings.flag("sym", True)
    return WeightFormat("integer", int(bits), _group(settings), zeros, settings.flag("desc_act", False))


def _fp8(block: list[int]) -> WeightFormat:
    if block not in ([], [BLOCK, BLOCK]):
        raise UnsupportedLayer("FP8 weights need a scale for each 128 x 128 block, each row or the whole matrix")
    return WeightFormat("block_fp8" if block else "channel_fp8", 8)


def _group(settings: HuggingFaceConfig) -> int:
    size = BLOCK if settings["group_size"].value in (-1, "-1") else settings.size("group_size", BLOCK)
    return next((group for group in (128, 64) if size % group == 0), 32)


def _compressed_tensors(settings: HuggingFaceConfig) -> WeightFormat:
    groups = settings["config_groups"]
    schemes = [HuggingFaceConfig(groups.child(name, value)) for name, value in groups.pairs().items()]
    formats = {_scheme(scheme) for scheme in schemes if "weights" in scheme} or {WeightFormat("plain")}
    if len(formats) > 1:
        raise UnsupportedLayer("the config_groups differ, and which layers each has is not worked out")
    return formats.pop()


def _scheme(scheme: HuggingFaceConfig) -> WeightFormat:
    """Return the format of one of compressed-tensors' `config_groups`."""
    weights = HuggingFaceConfig(scheme["weights"])
    bits, size = weights.size("num_bits", 8), weights["group_size"].value
    is_float, is_grouped = weights["type"].value == "float", size not in (None, -1)
    if is_float and bits == 8 and not is_grouped:
        block = weights["block_structure"]
        parts = block.text().split("x") if isinstance(block.value, str) else [each.value for each in block.elements()]
        return _fp8([block.holding(part).integer() for part in parts])
    if is_float and (bits, size) == (4, 32):
        return WeightFormat("mxfp4")
    if not is_float and "input_activations" not in scheme and bits in (2, 3, 4, 5, 6, 8):
        is_permuted = weights["actorder"].value in (True, "group", "dynamic")
        return WeightFormat("integer", bits, _group(weights), not weights.flag("symmetric", True), is_permuted)
    if not is_float and bits == 8 and not is_grouped and scheme["input_activations.num_bits"].value == 8:
        return WeightFormat("w8a8_int8", 8, zeros=not scheme.flag("input_activations.symmetric", True))
    raise UnsupportedLayer(f"no built-in kernel reads this {bits}-bit scheme of compressed-tensors")
