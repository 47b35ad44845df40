"""IEEE 754 on finite operands, in integers: a float is a sign and a multiple of 2^-298, which holds any product."""

import numpy as np

UNIT = 298
SMALLEST_NORMAL = 1 << (UNIT - 126)
MODES = ("nearest", "zero", "down", "up")


def exact_results(operands):
    results = np.zeros((2, 4, 3, *operands.shape[1:]), np.uint32)
    for ftz, *index in np.ndindex(2, *operands.shape[1:]):
        a, b, c = (decode(int(bits), ftz) for bits in operands[:, *index])
        product = (a[0] ^ b[0], a[1] * b[1] >> UNIT)
        for number, mode in enumerate(MODES):
            exact = (add(product, c, mode), add(a, b, mode), product)
            results[ftz, number, :, *index] = [encode(*value, mode, ftz) for value in exact]
    return results


def decode(bits, ftz):
    exponent, fraction = bits >> 23 & 255, bits & 0x7FFFFF
    significand = fraction | 1 << 23 if exponent else 0 if ftz else fraction
    return bits >> 31, significand << (max(exponent, 1) - 150 + UNIT)


def add(x, y, mode):
    total = sum(-size if negative else size for negative, size in (x, y))
    zero_is_negative = x[0] if x[0] == y[0] else mode == "down"
    return int(total < 0 if total else zero_is_negative), abs(total)


def encode(negative, size, mode, ftz):
    """Return the results. With ftz, those below the smallest normal after rounding to 24 bits are flushed."""
    away = mode == ("down" if negative else "up")
    shift = max(size.bit_length() - 24, 1 if ftz else UNIT - 149)
    kept, lost = divmod(size, 1 << shift)
    kept += 2 * lost + kept % 2 > 1 << shift if mode == "nearest" else away and lost > 0
    if ftz and kept << shift < SMALLEST_NORMAL:
        return negative << 31
    bits = ((shift - (UNIT - 149)) << 23) + kept
    return negative << 31 | min(bits, 0x7F800000 if mode == "nearest" or away else 0x7F7FFFFF)
