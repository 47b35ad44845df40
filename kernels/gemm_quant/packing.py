"""This module packs a layer's codes and scales into the bytes that the kernels read. See docs/quantized.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array, encode
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import cdiv, round_up

VERSION = 1
WIDTHS = (8, 6, 5, 4, 3, 2)  # in the order that they are stored
PANEL_COLUMNS, BLOCK_ROWS = 64, 128
GROUPS = (128, 64, 32)  # rows that share a stored scale


@dataclass(frozen=True)
class Layer:
    """A `Layer` is a quantised weight, unpacked from any checkpoint format.

    W[inputs[r], n] = (codes[r, n] - zeros[g, n]) * scales[g, n], where g = groups[r].
    """

    codes: Array  # u8 [K, N]
    groups: Array  # [K]
    inputs: Array  # [K], a permutation
    bits: Array  # [G]
    scales: Array  # [G, N]
    zeros: Array | None = None  # u8 [G, N], or None for half the range
    bias: Array | None = None


@dataclass(frozen=True)
class PanelLayout:
    """A `PanelLayout` says where each block's codes, scales and zero points lie in a panel of 64 columns."""

    rows_of_width: Sequence[int]  # for each of WIDTHS
    group: int
    zeros: bool

    def block_bytes(self, bits: int) -> int:
        return PANEL_COLUMNS * (BLOCK_ROWS * bits // 8 + BLOCK_ROWS // self.group * (2 + self.zeros))

    @property
    def panel_bytes(self) -> int:
        return sum(rows // BLOCK_ROWS * self.block_bytes(b) for b, rows in zip(WIDTHS, self.rows_of_width, strict=True))

    def blocks(self, data: Array) -> Iterator[tuple[int, Array, Array, Array]]:
        """Yield each block's width, and views of its codes, scales and zero points in every panel."""
        start = 0
        for bits, rows in zip(WIDTHS, self.rows_of_width, strict=True):
            code_bytes = PANEL_COLUMNS * BLOCK_ROWS * bits // 8
            for _ in range(rows // BLOCK_ROWS):
                block = data[:, start : start + self.block_bytes(bits)]
                codes, scales, zeros = np.split(
                    block, [code_bytes, code_bytes + 2 * PANEL_COLUMNS * BLOCK_ROWS // self.group], axis=1
                )
                yield bits, codes.view("<u2"), scales.view("<u2"), zeros
                start += block.shape[1]


def pack(layer: Layer, dtype: str) -> tuple[Array, Array | None, dict[str, Any]]:
    """Return the packed bytes, the column of X for each stored row (None if in order), and the problem values."""
    k, n = layer.codes.shape
    sources, groups = _arrange(layer)
    order = np.where(sources < 0, -1, layer.inputs[sources]).astype("<i4")
    permuted = not np.array_equal(order[:k], np.arange(k))
    group = next(size for size in GROUPS if np.array_equal(groups, groups[::size].repeat(size)))
    widths = layer.bits[groups[::BLOCK_ROWS]]
    halves = (1 << (layer.bits - 1)).astype(np.uint8)
    stored_zeros = None if layer.zeros is None or np.all(layer.zeros == halves[:, None]) else layer.zeros
    layout = PanelLayout([BLOCK_ROWS * int(np.sum(widths == b)) for b in WIDTHS], group, stored_zeros is not None)

    data = np.empty((cdiv(n, PANEL_COLUMNS), layout.panel_bytes), np.uint8)
    all_scales = encode(layer.scales, DTYPES[dtype]).view("<u2")
    block = np.zeros((BLOCK_ROWS, len(data) * PANEL_COLUMNS), np.uint8)
    for index, (bits, codes, scales, zeros) in enumerate(layout.blocks(data)):
        rows = slice(index * BLOCK_ROWS, (index + 1) * BLOCK_ROWS)
        block[:, :n] = layer.codes[sources[rows]]
        if stored_zeros is None:  # narrower rows that fill up a block move to the middle of its range
            block += ((1 << (bits - 1)) - halves[groups[rows]])[:, None]
            block[sources[rows] < 0] = 1 << (bits - 1)
        else:
            padding = np.flatnonzero(sources[rows] < 0)
            block[padding, :n] = stored_zeros[groups[rows][padding]]
            zeros[...] = _by_panel(stored_zeros[groups[rows][::group]])
        block[:, n:] = 0
        codes[...] = _interleave(block, bits)
        scales[...] = _by_panel(all_scales[groups[rows][::group]])

    problem = {"n": n, "k": k, "dtype": dtype, "packing_version": VERSION, "rows": len(sources)}
    problem |= {f"rows{bits}": rows for bits, rows in zip(WIDTHS, layout.rows_of_width, strict=True)}
    problem |= {"group": group, "zeros": int(layout.zeros), "permuted": int(permuted)}
    return data, order if permuted else None, problem


def _arrange(layer: Layer) -> tuple[Array, Array]:
    """Return each stored row's row in the layer (-1 for padding) and its group. The widest groups come first."""
    ranked = np.argsort(-layer.bits, kind="stable")
    counts = np.bincount(layer.groups, minlength=len(ranked))[ranked]
    room = counts + -counts % min(GROUPS)
    room[np.flatnonzero(counts)[-1]] += round_up(int(room.sum()), BLOCK_ROWS) - room.sum()
    place_in_group = np.arange(room.sum()) - (room.cumsum() - room).repeat(room)
    sources = np.full(room.sum(), -1)
    sources[place_in_group < counts.repeat(room)] = np.lexsort((layer.groups, -layer.bits[layer.groups]))
    return sources, ranked.repeat(room)


def _by_panel(table: Array) -> Array:
    padded = np.pad(table, ((0, 0), (0, -table.shape[1] % PANEL_COLUMNS)))
    return padded.reshape(len(table), -1, PANEL_COLUMNS).swapaxes(0, 1).reshape(-1, len(table) * PANEL_COLUMNS)


def _interleave(block: Array, bits: int) -> Array:
    """Return a block's codes as half-words, for each panel. A lane's two columns are neighbours in its streams."""
    pairs = block.view("<u2")
    fields = (pairs & 0xFF | pairs >> 8 << bits).reshape(16, 8, -1)
    streams = np.zeros((2 * bits, *fields.shape[1:]), "<u2")
    for index, field in enumerate(fields):
        word, shift = divmod(2 * bits * index, 16)
        streams[word] |= field << shift
        if shift + 2 * bits > 16:
            streams[word + 1] |= field >> (16 - shift)
    vector = 2 if bits % 2 else 4
    # Axes: vector, word in it, lane % 4, half, panel, strip, lane // 4.
    split = streams.reshape(-1, vector, 4, 2, fields.shape[2] // 32, 4, 8)
    words = split[:, :, :, 0] | split[:, :, :, 1].astype("<u4") << 16
    return np.ascontiguousarray(words.transpose(3, 4, 0, 5, 2, 1)).view("<u2").reshape(split.shape[4], -1)
