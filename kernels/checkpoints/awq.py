"""This module checks the tensors of an AWQ layer, and unpacks them."""

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.kernels.checkpoints.layer_tensors import FLOATS, LayerTensors
from kernelctl.kernels.checkpoints.settings import Settings
from kernelctl.kernels.gemm_quant.packing import Layer
from kernelctl.spec.expr.tree import cdiv

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight columns lies


def read_awq(tensors: LayerTensors, settings: Settings) -> Layer:
    """Return an AWQ layer, without its bias."""
    settings.get(["version", "checkpoint_format", "format"], ["gemm"], "gemm")
    settings.get(["backend"], ["autoawq", "auto"], "auto")
    settings.get(["bits", "w_bit"], [4])
    tensors.allow_only("qweight", "qzeros", "scales")
    words = tensors.read("qweight", ["I32"], [None, None])
    k, n = len(words), 8 * words.shape[1]
    size = settings.group_size(["group_size", "q_group_size"], k)
    count, why = cdiv(k, size), f"qweight and the config give K = {k}, N = {n} and groups of {size}"
    scales = tensors.read("scales", FLOATS, [count, n], why)
    zeros = _unpack(tensors.read("qzeros", ["I32"], [count, n // 8], why))
    return Layer(_unpack(words), np.arange(k) // size, np.arange(k), np.full(count, 4), scales, zeros)


def _unpack(words: Array) -> Array:
    """Return the values as [K, N], with K dense in memory, which is how the packer reads them."""
    by_column = np.ascontiguousarray(words.T)
    values = np.empty((len(by_column), 8, len(words)), np.uint8)
    for column, nibble in enumerate(_NIBBLES):
        np.bitwise_and(by_column >> 4 * nibble, 15, out=values[:, column], casting="unsafe")
    return values.reshape(-1, len(words)).T
