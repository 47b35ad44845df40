"""This module reads the layers that compressed-tensors writes: packed integers, int8, FP8 and MXFP4."""

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.kernels.checkpoints import fp8
from kernelctl.kernels.checkpoints.bit_streams import unpack
from kernelctl.kernels.checkpoints.layer_tensors import FLOATS, LayerTensors
from kernelctl.kernels.checkpoints.settings import Settings
from kernelctl.kernels.checkpoints.weights import FP8_BLOCK, AnyLayer, BlockFp8Weight, W8A8Weight
from kernelctl.kernels.gemm_quant.mxfp4 import GROUP, Mxfp4Layer
from kernelctl.kernels.gemm_quant.packing import WIDTHS, Layer
from kernelctl.spec.expr.tree import cdiv

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")
_OF_INPUT = ("input_scale", "input_zero_point")


def read_compressed(tensors: LayerTensors, settings: Settings, dtype: str) -> AnyLayer:
    """Return a quantised layer, without its bias.

    Activations that no operator quantises as the config says stay 16-bit where the weights can be packed.
    """
    scheme = _scheme_of(settings, tensors.layer)
    named_by = scheme if scheme.values.get("format") else settings
    stored_as = named_by.get(["format"], [*_FORMATS, "mixed-precision"])
    weights, inputs = scheme.section("weights"), scheme.section("input_activations")
    if weights.get(["type"], ["int", "float"], "int") == "float":
        weights.get(["symmetric"], [True], True)
        if weights.get(["num_bits"], [4, 8], 8) == 8:
            return _read_fp8(tensors, weights, inputs, dtype)
        if stored_as != "mxfp4-pack-quantized":
            raise settings.error(f"4-bit floats must be stored as mxfp4-pack-quantized, not as {stored_as}")
        weights.get(["group_size"], [GROUP])
        tensors.allow_only("weight_packed", "weight_scale")
        blocks, scales = (tensors.read(name, ["U8"], [None, None]) for name in ("weight_packed", "weight_scale"))
        return Mxfp4Layer.checked(tensors.full_name("weight_scale"), blocks, scales)
    bits = weights.get(["num_bits"], [*WIDTHS, 7], 8)
    codes = _read_packed(tensors, bits) if tensors.has("weight_packed") else _read_unpacked(tensors, bits)
    layer = _integer_layer(tensors, weights, codes, bits)
    is_int8 = inputs.values.get("type", "int") == "int" and inputs.values.get("num_bits") == bits == 8
    by_channel = len(layer.scales) == 1 and layer.zeros is None
    if not (is_int8 and by_channel and inputs.values.get("strategy") in ("token", "tensor")):
        return layer
    return _with_activations(tensors, inputs, (codes ^ 0x80).view(np.int8), layer.scales, dtype)


def refuse_transforms(settings: Settings) -> None:
    """Refuse a model whose activations must be rotated as it runs. A rotation folded into weights needs nothing."""
    groups = settings.section("transform_config").section("config_groups")
    for name in groups.values:
        uses = groups.section(name).values.get("apply")
        if not isinstance(uses, list) or any(
            not isinstance(use, dict) or use.get("location") not in ("weight_input", "weight_output") for use in uses
        ):
            raise settings.error(f"the config's transform {name!r} rotates activations as the model runs")


def _scheme_of(settings: Settings, layer: str) -> Settings:
    """Return the layer's group of the config: that with its name, else with the least pattern, else with `Linear`."""

    def names_layer(target: str) -> bool:
        return settings.matches(target[3:], layer) if target.startswith("re:") else target == layer

    if ignored := next(filter(names_layer, settings.names("ignore")), None):
        raise settings.error(f"it is quantised, but the config's ignore has {ignored!r}")
    groups = settings.section("config_groups")
    schemes = {target: scheme for scheme in map(groups.section, groups.values) for target in scheme.names("targets")}
    target = min(filter(names_layer, schemes), key=lambda target: (target != layer, target), default="Linear")
    if len(groups.values) == 1:  # its targets may be the model's names for layers that were saved under others
        return groups.section(*groups.values)
    if target not in schemes:
        raise settings.error("it is quantised, but none of the config's config_groups has it among its targets")
    return schemes[target]


def _read_packed(tensors: LayerTensors, bits: int) -> Array:
    """Return the codes as [N, K], with half the range added."""
    tensors.allow_only("weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx", *_OF_INPUT)
    n, k = tensors.read("weight_shape", ["I64", "I32"], [2]).tolist()
    why = f"weight_shape is [{n}, {k}], and the config gives {bits} bits"
    # Early releases let no code straddle two words. Their rows are longer, and so refused, unless they are very short.
    if 32 % bits and k > 32 // bits and cdiv(k, 32 // bits) == cdiv(k * bits, 32):
        raise tensors.error("weight_packed", "is too narrow to tell which release of compressed-tensors packed it")
    return unpack(tensors.read("weight_packed", ["I32"], [n, cdiv(k * bits, 32)], why).T, bits).T[:, :k]


def _read_unpacked(tensors: LayerTensors, bits: int) -> Array:
    """Return the same, from a byte for each weight."""
    values = tensors.read("weight", ["I8"], [None, None])
    tensors.allow_only("weight", "weight_scale", "weight_zero_point", "weight_g_idx", *_OF_INPUT)
    return _unsigned(tensors, "weight", values, bits)


def _unsigned(tensors: LayerTensors, name: str, values: Array, bits: int) -> Array:
    codes: Array = values.view(np.uint8) + np.uint8(1 << (bits - 1))
    if bits < 8 and codes.max() >> bits:
        raise tensors.error(name, f"has a value that does not fit the config's {bits} bits")
    return codes


def _integer_layer(tensors: LayerTensors, weights: Settings, codes: Array, bits: int) -> Layer:
    n, k = codes.shape
    strategy = weights.get(["strategy"], ["tensor", "channel", "group"])
    size = weights.group_size(["group_size"], k) if strategy == "group" else k
    count, why = cdiv(k, size), f"the weight is [{n}, {k}], and the config gives groups of {size}"

    def read_table(name: str, types: tuple[str, ...]) -> Array:
        if strategy == "tensor":
            return np.broadcast_to(tensors.read_one(name, types), (1, n))
        return tensors.read(name, types, [n, count], why).T

    zeros: Array | None = None
    if weights.get(["symmetric"], [True, False], True):  # early releases stored zeros all the same
        if tensors.has("weight_zero_point") and tensors.read("weight_zero_point", ["I8", "I32"], None).any():
            raise tensors.error("weight_zero_point", "is not all 0, but the config says symmetric")
    elif tensors.type_of("weight_zero_point") == "I32":
        zeros = unpack(tensors.read("weight_zero_point", ["I32"], [cdiv(n * bits, 32), count], why), bits)[:n].T
    else:
        zeros = _unsigned(tensors, "weight_zero_point", read_table("weight_zero_point", ("I8",)), bits)

    groups = np.arange(k) // size
    if tensors.has("weight_g_idx") or weights.values.get("actorder") in ("group", "dynamic", True):
        stored = tensors.read("weight_g_idx", ["I32", "I64"], [k], why)
        if np.array_equal(np.sort(stored), groups):
            groups = stored
        elif np.any(stored != -1):  # it is left at -1 where nothing was reordered
            raise tensors.error("weight_g_idx", f"must put {size} rows in each of {count} groups")
    layer = Layer(codes.T, groups, np.arange(k), np.full(count, bits), read_table("weight_scale", FLOATS), zeros)
    return layer.widened(8) if bits == 7 else layer


def _read_fp8(tensors: LayerTensors, weights: Settings, inputs: Settings, dtype: str) -> BlockFp8Weight | W8A8Weight:
    strategy = weights.get(["strategy"], ["tensor", "channel", "block"])
    if not inputs.values:
        raise inputs.error("its weights are FP8 and its activations are not quantised, and no operator runs that")
    inputs.get(["type"], ["float"])
    inputs.get(["num_bits"], [8], 8)
    inputs.get(["symmetric"], [True], True)
    if strategy == "block":
        weights.get(["block_structure"], [[FP8_BLOCK, FP8_BLOCK], "128x128"])
        inputs.get(["dynamic"], [True])
        return fp8.read_blocks(tensors, "weight_scale", dtype)
    data = fp8.read_e4m3(tensors)
    tensors.allow_only("weight", "weight_scale", "weight_zero_point", *_OF_INPUT)
    for name in filter(tensors.has, ("weight_zero_point", "input_zero_point")):
        if tensors.read(name, ["F8_E4M3", "I8"], None).any():
            raise tensors.error(name, "is not all 0, but the config says symmetric")
    if strategy == "tensor":
        return _with_activations(tensors, inputs, data, tensors.read_one("weight_scale", FLOATS), dtype)
    return _with_activations(tensors, inputs, data, tensors.read("weight_scale", FLOATS, [len(data), 1]), dtype)


def _with_activations(tensors: LayerTensors, inputs: Settings, data: Array, scales: Array, dtype: str) -> W8A8Weight:
    is_static = not inputs.get(["dynamic"], [True, False], False)
    strategy = inputs.get(["strategy"], ["tensor"] if is_static else ["token", "tensor"])
    has_zeros = not inputs.get(["symmetric"], [True, False], True)
    zero_point = tensors.read_one("input_zero_point", ["I8", "I32"]) if is_static and has_zeros else None
    return W8A8Weight(
        data=data,
        dtype=dtype,
        weight_type="int8" if data.dtype == np.int8 else "e4m3",
        scales=fp8.for_each_row(scales, len(data)),
        activations="static" if is_static else strategy,
        input_scale=fp8.read_input_scale(tensors, "input_scale") if is_static else None,
        input_zero_point=None if zero_point is None else zero_point.astype(np.int32),
        sums=data.sum(1, dtype=np.int32) if has_zeros else None,
    )
