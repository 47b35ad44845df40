"""This module checks the tensors of a GPTQ layer, and unpacks them."""

from dataclasses import replace

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.kernels.checkpoints.bit_streams import unpack
from kernelctl.kernels.checkpoints.layer_tensors import FLOATS, LayerTensors
from kernelctl.kernels.checkpoints.settings import Settings
from kernelctl.kernels.gemm_quant.packing import Layer
from kernelctl.spec.expr.tree import cdiv


def with_layers_own(settings: Settings, layer: str) -> Settings:
    """Return the settings with GPTQModel's first `dynamic` rule that matches the layer. Exclusions come first."""
    rules = settings.section("dynamic")
    for pattern in sorted(rules.values, key=lambda pattern: not pattern.startswith("-:")):
        if rules.matches(pattern[2:] if pattern[:2] in ("+:", "-:") else pattern, layer):
            if pattern.startswith("-:"):
                raise settings.error(f"the config's dynamic rule {pattern!r} says that it is not quantised")
            return replace(settings, values={**settings.values, **rules.section(pattern).values})
    return settings


def read_gptq(tensors: LayerTensors, settings: Settings) -> Layer:
    """Return a GPTQ layer, without its bias."""
    settings.get(["is_marlin_format"], [False], False)
    version = settings.get(["checkpoint_format", "format"], ["gptq", "gptq_v2"], "gptq")
    bits = settings.get(["bits"], [2, 3, 4, 8])
    tensors.allow_only("qweight", "qzeros", "scales", "g_idx")
    words = tensors.read("qweight", ["I32"], [None, None])
    k, n = len(words) * 32 // bits, words.shape[1]
    if len(words) * 32 % bits:
        raise tensors.error("qweight", f"has {len(words)} rows, which do not hold whole {bits}-bit values")
    size = settings.group_size(["group_size", "q_group_size"], k)
    count, why = cdiv(k, size), f"qweight and the config give K = {k}, N = {n}, {bits} bits and groups of {size}"
    scales = tensors.read("scales", FLOATS, [count, n], why)
    packed_zeros = tensors.read("qzeros", ["I32"], [count, cdiv(n * bits, 32)], why).view("<u4")
    is_from_gptqmodel = "gptqmodel:" in str(settings.values.get("meta"))
    if version == "gptq" and not is_from_gptqmodel and (spoilt := _first_spoilt_zero(packed_zeros, bits, n)):
        raise tensors.error(
            "qzeros",
            f"has a zero point of 0 in group {spoilt[0]}, column {spoilt[1]}, whose packing as GPTQ v1 overwrote "
            "those after it; quantise the layer again, with sym or as gptq_v2",
        )
    # Version 1 stores one less. GPTQModel subtracts it from the whole word, so that a 0 borrows from its neighbour.
    if version == "gptq" and bits != 3:
        packed_zeros = packed_zeros + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    zeros = unpack(packed_zeros.T, bits).T[:, :n]
    if version == "gptq" and bits == 3:
        zeros = (zeros + 1) % 8
    if settings.get(["sym"], [True, False], False) and np.any(zeros != 1 << (bits - 1)):
        raise tensors.error("qzeros", f"is not all {1 << (bits - 1)} when read as {version}, but the config says sym")
    groups = _gptq_groups(tensors, settings, np.arange(k) // size, why)
    return Layer(unpack(words, bits), groups, np.arange(k), np.full(count, bits), scales, zeros)


def _first_spoilt_zero(words: Array, bits: int, n: int) -> tuple[int, int] | None:
    """Return the group and column of the first GPTQ v1 zero point whose packing destroyed its neighbours, if any.

    AutoGPTQ ORs each value less one into its word with no mask, so a 0 sets every bit from there to the top. A layer
    in which some 0 has not done so comes from a packer without that fault.
    """
    word, shift = np.divmod(np.arange(n - 1) * bits, 32)
    from_field_up, field = words[:, word] >> shift, (1 << bits) - 1
    is_zero = (from_field_up & field == field) & (shift + bits < 32)
    if not is_zero.any() or np.any(is_zero & (from_field_up != 0xFFFFFFFF >> shift)):
        return None
    group, column = np.argwhere(is_zero)[0]
    return int(group), int(column)


def _gptq_groups(tensors: LayerTensors, settings: Settings, in_order: Array, why: str) -> Array:
    count = int(in_order[-1]) + 1
    act_order = settings.get(["desc_act"], [True, False], "unstated")
    if not tensors.has("g_idx") and (act_order is not True or count == 1):
        return in_order
    groups = tensors.read("g_idx", ["I32", "I64"], [len(in_order)], why)
    if groups.min() < 0 or groups.max() >= count:
        raise tensors.error("g_idx", f"runs from {groups.min()} to {groups.max()}, and there are {count} groups")
    if not groups.any():  # some writers leave it blank
        return in_order
    if act_order is False and np.any(np.diff(groups) < 0):
        raise tensors.error("g_idx", "reorders the rows, but the config's desc_act is false")
    return groups
