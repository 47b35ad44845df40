"""This module unpacks the streams of bits in which GPTQ, EXL2 and compressed-tensors store their codes."""

import numpy as np

from kernelctl.device.host_arrays import Array


def unpack(words: Array, bits: int) -> Array:
    """Return the values of a bit stream that runs down each column. Bits left over at the end are dropped."""
    words = words.view("<u4")
    if bits in (4, 8):
        octets = np.ascontiguousarray(words.T).view(np.uint8)
        if bits == 8:
            return octets.T
        pairs = octets.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8).T
    values = np.empty((len(words) * 32 // bits, words.shape[1]), np.uint8)
    for index in range(32):
        word, shift = divmod(index * bits, 32)
        these = values[index::32]
        fields = words[word::bits][: len(these)] >> shift
        if shift + bits > 32:
            fields |= words[word + 1 :: bits][: len(these)] << (32 - shift)
        np.bitwise_and(fields, (1 << bits) - 1, out=these, casting="unsafe")
    return values
