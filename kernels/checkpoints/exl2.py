"""This module checks the tensors of an EXL2 layer, and unpacks them."""

import numpy as np

from kernelctl.kernels.checkpoints.bit_streams import unpack
from kernelctl.kernels.checkpoints.layer_tensors import LayerTensors
from kernelctl.kernels.gemm_quant.packing import WIDTHS, Layer


def read_exl2(tensors: LayerTensors) -> Layer:
    """Return an EXL2 layer, without its bias, and with the columns that pad N to a multiple of 32."""
    tensors.allow_only("q_weight", "q_groups", "q_scale", "q_scale_max", "q_invperm", "q_perm", "q_group_map")
    words = tensors.read("q_weight", ["I32"], [None, None])
    pairs = tensors.read("q_groups", ["I16"], [None])
    if words.shape[1] % 32:
        raise tensors.error("q_weight", f"must have a multiple of 32 columns, not {words.shape[1]}")
    if len(pairs) % 2:
        raise tensors.error("q_groups", f"must hold pairs, and has {len(pairs)} values")
    bits, starts = pairs[::2].astype(int), pairs[1::2].view("<u2").astype(int)
    if not np.isin(bits, WIDTHS).all():
        raise tensors.error("q_groups", f"has a width of {bits[~np.isin(bits, WIDTHS)][0]} bits")
    ends = np.append(starts[1:], len(words))
    if starts[0] != 0 or np.any(ends <= starts):
        raise tensors.error("q_groups", f"must have starts that rise from 0 within q_weight's {len(words)} rows")
    sizes = (ends - starts) * 32 // bits
    count, k, n = len(bits), int(sizes.sum()), words.shape[1]
    why = f"q_weight and q_groups give K = {k}, N = {n} and {count} groups"

    stored_at = tensors.read("q_invperm", ["I32", "I16"], [k], why)
    stored_at = stored_at.view("<u2") if stored_at.itemsize == 2 else stored_at
    inputs = np.argsort(stored_at)
    if not np.array_equal(stored_at[inputs], np.arange(k)):
        raise tensors.error("q_invperm", f"is not a permutation of 0 to {k - 1}")
    roots = unpack(tensors.read("q_scale", ["I32"], [count, n // 8], why).T, 4).T + 1
    # Both steps round to fp16, as they did when the layer was quantised.
    steps = tensors.read("q_scale_max", ["F16"], [count], why) / np.float16(256)
    scales = (roots.astype(np.float32) ** 2 * steps[:, None]).astype(np.float16)
    codes = np.concatenate([unpack(words[a:b], width) for a, b, width in zip(starts, ends, bits.tolist(), strict=True)])
    return Layer(codes, np.arange(count).repeat(sizes), inputs, bits, scales)
