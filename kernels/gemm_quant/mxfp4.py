"""This module packs MXFP4 weights into the bytes that include/mxfp4.cuh decodes. See docs/quantized.md."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.errors import InputError
from kernelctl.kernels.gemm_quant.packing import PanelLayout, problem_values
from kernelctl.kernels.gemm_quant.panels import BLOCK_ROWS, PANEL_COLUMNS, by_block, padded

GROUP = 32
LARGEST_EXPONENT = 139  # a scale of 2^12
_TURNS = (0, 4, 10, 2, 6, 12, 8, 14)  # how far a word is rotated to the left, to bring each pair of codes into place
_PLACES = (6, 7, 8, 15)  # where a code's bits then are
_GAPS_OF_FIRST = 0x0603  # the bits of each half that the first word has left for the last two pairs


@dataclass(frozen=True)
class Mxfp4Layer:
    """An `Mxfp4Layer` has 4-bit floats, two to a byte with the low one first, and a power of two for each 32."""

    codes: Array  # u8 [N, K / 2]
    exponents: Array  # u8 [N, K / 32]; a scale is 2 ** (exponent - 127)
    bias: Array | None = None

    @staticmethod
    def checked(name: str, blocks: Array, scales: Array) -> "Mxfp4Layer":
        """Return the layer of blocks that are [N, K / 32, 16] or [N, K / 2]. Errors call the scales `name`."""
        if blocks.dtype != np.uint8 or scales.dtype != np.uint8:
            raise InputError(f"{name} and their blocks must be uint8, not {scales.dtype} and {blocks.dtype}")
        n, groups = scales.shape if scales.ndim == 2 else (0, 0)
        if not n * groups or blocks.shape not in ((n, groups, GROUP // 2), (n, groups * GROUP // 2)):
            shapes = f"{list(scales.shape)} and {list(blocks.shape)}"
            raise InputError(f"{name} must be [N, K / 32], for blocks of [N, K / 32, 16] or [N, K / 2], not {shapes}")
        if (largest := scales.max()) > LARGEST_EXPONENT:
            raise InputError(f"{name} has an exponent of {largest}; the largest that can be run is {LARGEST_EXPONENT}")
        return Mxfp4Layer(blocks.reshape(n, -1), scales)

    @property
    def shape(self) -> tuple[int, int]:
        """Return N and K."""
        return len(self.codes), 2 * self.codes.shape[1]

    def columns(self, which: Array | slice) -> "Mxfp4Layer":
        """Return the layer with only these columns of its weight. The bias stays as it is."""
        return replace(self, codes=self.codes[which], exponents=self.exponents[which])


def pack_mxfp4(layer: Mxfp4Layer, dtype: str) -> tuple[Array, None, dict[str, Any]]:
    """Return what `pack` does for integers. The bytes are the same for either type."""
    n, k = layer.shape
    codes = padded(padded(layer.codes, BLOCK_ROWS // 2, 1), PANEL_COLUMNS, 0)
    exponents = padded(padded(layer.exponents, BLOCK_ROWS // GROUP, 1), PANEL_COLUMNS, 0)
    panels, blocks = len(codes) // PANEL_COLUMNS, exponents.shape[1] * GROUP // BLOCK_ROWS
    # A byte of the checkpoint is one pair of a lane, and four bytes in a row belong to four lanes.
    quads = np.ascontiguousarray(codes).view("<u4").reshape(len(codes) // 2, 2, -1, 4)
    words = np.zeros((len(quads), 4 * quads.shape[2]), "<u8")
    for pair, table in enumerate(_words_of_pairs()):
        words |= table.take(np.ascontiguousarray(quads[:, pair % 2, :, pair // 2]).view(np.uint8))
    # The axes: panel, strip, lane // 4, block, vector, group in it, lane % 4.
    in_order = words.reshape(panels, 4, 8, blocks, 2, 2, 4).transpose(0, 3, 1, 4, 2, 6, 5)
    parts = [np.ascontiguousarray(in_order).view(np.uint8), by_block(exponents, blocks)]
    data = np.concatenate([part.reshape(panels, blocks, -1) for part in parts], 2).reshape(panels, -1)
    layout = PanelLayout.of_one_width(4, k, 2 * GROUP, zeros=False)  # two exponents take the room of one 16-bit scale
    return data, None, problem_values(n, k, dtype, layout) | {"weight_format": "mxfp4"}


@cache
def _words_of_pairs() -> Array:
    """Return, for each of a group's eight pairs and each byte, the bits that it sets in the lane's two words."""
    tables, octets = np.zeros((8, 256), "<u8"), np.arange(256, dtype="<u8")
    for pair, turn in enumerate(_TURNS):
        for bit in range(8):
            place = (bit // 4 * 16 + _PLACES[bit % 4] - turn) % 32
            word = pair // 3 if pair < 6 else 1 - (_GAPS_OF_FIRST >> place % 16 & 1)
            tables[pair] |= (octets >> bit & 1) << 32 * word + place
    return tables
