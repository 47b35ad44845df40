import numpy as np

from kernelctl.device.host_arrays import decode
from kernelctl.spec.dtypes import DTYPES


def every_byte_in_every_place(rng, words):
    return {"packed": np.stack([rng.permutation(words) % 256 for _ in range(4)], axis=1)}


def widen(packed):
    """Return the widened values. The shifts read e4m3's NaN as the next value up, 480."""
    e4m3 = decode(packed, DTYPES["e4m3"])
    return np.stack([packed.view(np.int8), e4m3, np.where(np.isnan(e4m3), np.where(packed < 128, 480, -480), e4m3)])
