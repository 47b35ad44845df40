"""This module checks the tensors of a GPTQ, AWQ or EXL2 layer, and unpacks them into a `Layer`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.kernels.gemm_quant.checkpoint import FLOATS, Checkpoint
from kernelctl.kernels.gemm_quant.packing import WIDTHS, Layer
from kernelctl.spec.expr.tree import cdiv

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight columns lies


def read_layer(checkpoint: Checkpoint, n: int | None = None) -> Layer:
    """Return the checkpoint's layer. Columns past `n`, which pad the stored matrix, are dropped."""
    is_exl2 = checkpoint.has("q_weight") or checkpoint.has("q_groups")
    layer = _exl2(checkpoint) if is_exl2 else _gptq_or_awq(checkpoint)
    stored, padding = layer.codes.shape[1], 31 if is_exl2 else 0
    if n is not None and not (isinstance(n, int) and max(stored - padding, 1) <= n <= stored):
        raise checkpoint.error(
            "q_weight" if is_exl2 else "qweight", f"has {stored} columns, which n={n!r} does not fit"
        )
    bias = checkpoint.tensor("bias", FLOATS, [None]) if checkpoint.has("bias") else None
    if bias is not None and not (n or stored - padding) <= len(bias) <= stored:
        raise checkpoint.error("bias", f"must have shape [{n or stored}], not [{len(bias)}]")
    n = n or (stored if bias is None else len(bias))
    return replace(layer, codes=layer.codes[:, :n], scales=layer.scales[:, :n], bias=None if bias is None else bias[:n])


def unpack(words: Array, bits: int) -> Array:
    """Return the values of a bit stream that runs down each column. Bits left over at the end are dropped."""
    words = words.view("<u4")
    values = np.empty((len(words) * 32 // bits, words.shape[1]), np.uint8)
    for index in range(32):
        word, shift = divmod(index * bits, 32)
        these = values[index::32]
        fields = words[word::bits][: len(these)] >> shift
        if shift + bits > 32:
            fields |= words[word + 1 :: bits][: len(these)] << (32 - shift)
        np.bitwise_and(fields, (1 << bits) - 1, out=these, casting="unsafe")
    return values


class _Settings:
    """`_Settings` reads the quantisation config, and refuses values that cannot be read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.values: Mapping[str, Any] = checkpoint.settings()
        if not self.values:
            raise checkpoint.error("qweight", "needs quantize_config.json, or quantization_config in config.json")

    def get(self, names: Sequence[str], allowed: Sequence[Any], default: Any = None) -> Any:
        """Return a setting, under the first of its names that the config has. It must be one of `allowed`."""
        name, value = self._find(names)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if value is default is not None or any(value == option and type(value) is type(option) for option in allowed):
            return value
        raise self._refuse(name, value, " or ".join(map(str, allowed)))

    @property
    def is_from_gptqmodel(self) -> bool:
        meta = self.values.get("meta")
        return isinstance(meta, dict) and "gptqmodel:" in str(meta.get("quantizer"))

    def group_size(self, k: int) -> int:
        name, value = self._find(["group_size", "q_group_size"])
        if type(value) is not int or not (value == -1 or value > 0):
            raise self._refuse(name, value, "-1 or a positive integer")
        return k if value == -1 else min(value, k)

    def _find(self, names: Sequence[str]) -> tuple[str, Any]:
        return next(((name, self.values[name]) for name in names if name in self.values), (names[0], None))

    def _refuse(self, name: str, value: Any, expected: str) -> Exception:
        found = "is missing" if value is None else f"is {value!r:.60}"
        return self._checkpoint.error("qweight", f"cannot be read: the config's {name} {found}; expected {expected}")


def _gptq_or_awq(checkpoint: Checkpoint) -> Layer:
    settings = _Settings(checkpoint)
    method = settings.get(["quant_method"], ["gptq", "awq"], "awq" if "zero_point" in settings.values else "gptq")
    settings.get(["pack_dtype"], ["int32"], "int32")
    return _awq(checkpoint, settings) if method == "awq" else _gptq(checkpoint, settings)


def _gptq(checkpoint: Checkpoint, settings: _Settings) -> Layer:
    settings.get(["is_marlin_format"], [False], False)
    version = settings.get(["checkpoint_format", "format"], ["gptq", "gptq_v2"], "gptq")
    bits = settings.get(["bits"], [2, 3, 4, 8])
    words = checkpoint.tensor("qweight", ["I32"], [None, None])
    k, n = len(words) * 32 // bits, words.shape[1]
    if len(words) * 32 % bits:
        raise checkpoint.error("qweight", f"has {len(words)} rows, which do not hold whole {bits}-bit values")
    size = settings.group_size(k)
    count, why = cdiv(k, size), f"qweight and the config give K = {k}, N = {n}, {bits} bits and groups of {size}"
    scales = checkpoint.tensor("scales", FLOATS, [count, n], why)
    packed_zeros = checkpoint.tensor("qzeros", ["I32"], [count, cdiv(n * bits, 32)], why).view("<u4")
    if version == "gptq" and not settings.is_from_gptqmodel and (spoilt := _first_spoilt_zero(packed_zeros, bits, n)):
        raise checkpoint.error(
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
        raise checkpoint.error(
            "qzeros", f"is not all {1 << (bits - 1)} when read as {version}, but the config says sym"
        )
    groups = _gptq_groups(checkpoint, settings, np.arange(k) // size, why)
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


def _gptq_groups(checkpoint: Checkpoint, settings: _Settings, in_order: Array, why: str) -> Array:
    count = int(in_order[-1]) + 1
    act_order = settings.get(["desc_act"], [True, False], "unstated")
    if not checkpoint.has("g_idx") and (act_order is not True or count == 1):
        return in_order
    groups = checkpoint.tensor("g_idx", ["I32", "I64"], [len(in_order)], why)
    if groups.min() < 0 or groups.max() >= count:
        raise checkpoint.error("g_idx", f"runs from {groups.min()} to {groups.max()}, and there are {count} groups")
    if not groups.any():  # some writers leave it blank
        return in_order
    if act_order is False and np.any(np.diff(groups) < 0):
        raise checkpoint.error("g_idx", "reorders the rows, but the config's desc_act is false")
    return groups


def _awq(checkpoint: Checkpoint, settings: _Settings) -> Layer:
    settings.get(["version", "checkpoint_format", "format"], ["gemm"], "gemm")
    settings.get(["backend"], ["autoawq", "auto"], "auto")
    settings.get(["bits", "w_bit"], [4])
    words = checkpoint.tensor("qweight", ["I32"], [None, None])
    k, n = len(words), 8 * words.shape[1]
    size = settings.group_size(k)
    count, why = cdiv(k, size), f"qweight and the config give K = {k}, N = {n} and groups of {size}"
    scales = checkpoint.tensor("scales", FLOATS, [count, n], why)
    zeros = _unpack_awq(checkpoint.tensor("qzeros", ["I32"], [count, n // 8], why))
    return Layer(_unpack_awq(words), np.arange(k) // size, np.arange(k), np.full(count, 4), scales, zeros)


def _unpack_awq(words: Array) -> Array:
    values = np.empty((*words.shape, 8), np.uint8)
    for column, nibble in enumerate(_AWQ_NIBBLES):
        np.bitwise_and(words >> 4 * nibble, 15, out=values[..., column], casting="unsafe")
    return values.reshape(len(words), -1)


def _exl2(checkpoint: Checkpoint) -> Layer:
    words = checkpoint.tensor("q_weight", ["I32"], [None, None])
    pairs = checkpoint.tensor("q_groups", ["I16"], [None])
    if words.shape[1] % 32:
        raise checkpoint.error("q_weight", f"must have a multiple of 32 columns, not {words.shape[1]}")
    if len(pairs) % 2:
        raise checkpoint.error("q_groups", f"must hold pairs, and has {len(pairs)} values")
    bits, starts = pairs[::2].astype(int), pairs[1::2].view("<u2").astype(int)
    if not np.isin(bits, WIDTHS).all():
        raise checkpoint.error("q_groups", f"has a width of {bits[~np.isin(bits, WIDTHS)][0]} bits")
    ends = np.append(starts[1:], len(words))
    if starts[0] != 0 or np.any(ends <= starts):
        raise checkpoint.error("q_groups", f"must have starts that rise from 0 within q_weight's {len(words)} rows")
    sizes = (ends - starts) * 32 // bits
    count, k, n = len(bits), int(sizes.sum()), words.shape[1]
    why = f"q_weight and q_groups give K = {k}, N = {n} and {count} groups"

    stored_at = checkpoint.tensor("q_invperm", ["I32", "I16"], [k], why)
    stored_at = stored_at.view("<u2") if stored_at.itemsize == 2 else stored_at
    inputs = np.argsort(stored_at)
    if not np.array_equal(stored_at[inputs], np.arange(k)):
        raise checkpoint.error("q_invperm", f"is not a permutation of 0 to {k - 1}")
    roots = unpack(checkpoint.tensor("q_scale", ["I32"], [count, n // 8], why).T, 4).T + 1
    # Both steps round to fp16, as they did when the layer was quantised.
    steps = checkpoint.tensor("q_scale_max", ["F16"], [count], why) / np.float16(256)
    scales = (roots.astype(np.float32) ** 2 * steps[:, None]).astype(np.float16)
    codes = np.concatenate([unpack(words[a:b], width) for a, b, width in zip(starts, ends, bits.tolist(), strict=True)])
    return Layer(codes, np.arange(count).repeat(sizes), inputs, bits, scales)
