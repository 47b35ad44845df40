"""This module packs a layer's codes and scales into the bytes that the kernels read. See docs/quantized.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array, encode
from kernelctl.kernels.gemm_quant.panels import BLOCK_ROWS, PANEL_COLUMNS, integer_panels
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import cdiv, round_up

VERSION = 1
WIDTHS = (8, 6, 5, 4, 3, 2)  # in the order that they are stored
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

    @property
    def shape(self) -> tuple[int, int]:
        """Return N and K."""
        return self.codes.shape[1], len(self.codes)

    @property
    def zero_points(self) -> Array:
        """Return the zero points, whether they are stored or not."""
        halves = (1 << (self.bits - 1)).astype(np.uint8)[:, None]
        return np.broadcast_to(halves, self.scales.shape) if self.zeros is None else self.zeros

    def columns(self, which: Array | slice) -> "Layer":
        """Return the layer with only these columns of its weight. The bias stays as it is."""
        zeros = None if self.zeros is None else self.zeros[:, which]
        return replace(self, codes=self.codes.T[which].T, scales=self.scales[:, which], zeros=zeros)

    def widened(self, bits: int) -> "Layer":
        """Return the same weights, with every code moved to the middle of the range of this many bits."""
        if np.all(self.bits == bits):
            return self
        shifts = ((1 << (bits - 1)) - (1 << (self.bits - 1))).astype(np.uint8)[:, None]
        zeros = None if self.zeros is None else self.zeros + shifts
        return replace(self, codes=self.codes + shifts[self.groups], bits=np.full_like(self.bits, bits), zeros=zeros)


@dataclass(frozen=True)
class PanelLayout:
    """A `PanelLayout` says where each block's codes, scales and zero points lie in a panel of 64 columns."""

    rows_of_width: Sequence[int]  # for each of WIDTHS
    group: int
    zeros: bool

    @staticmethod
    def of_one_width(bits: int, k: int, group: int, zeros: bool) -> "PanelLayout":
        """Return the layout of K rows that are in order, and all of this width."""
        return PanelLayout([round_up(k, BLOCK_ROWS) * (width == bits) for width in WIDTHS], group, zeros)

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


def pack(
    layer: Layer, dtype: str, largest_group: int = GROUPS[0], with_zeros: bool = False
) -> tuple[Array, Array | None, dict[str, Any]]:
    """Return the packed bytes, the column of X for each stored row (None if in order), and the problem values.

    The smallest layout is chosen, unless `largest_group` or `with_zeros` asks for one that another layer needs.
    """
    n, k = layer.shape
    sources, groups = _arrange(layer)
    order = np.where(sources < 0, -1, layer.inputs[sources]).astype("<i4")
    permuted = not np.array_equal(order[:k], np.arange(k))
    group = next(s for s in GROUPS if s <= largest_group and np.array_equal(groups, groups[::s].repeat(s)))
    widths = layer.bits[groups[::BLOCK_ROWS]]
    with_zeros = with_zeros or (layer.zeros is not None and bool(np.any(layer.zeros != 1 << (layer.bits[:, None] - 1))))
    layout = PanelLayout([BLOCK_ROWS * int(np.sum(widths == b)) for b in WIDTHS], group, with_zeros)
    scales = encode(layer.scales, DTYPES[dtype]).view("<u2")
    is_bytewise = set(layer.bits.tolist()) in ({4}, {8})
    data = (_pack_at_once if is_bytewise else _pack_by_block)(layer, scales, sources, groups, layout)
    return data, order if permuted else None, problem_values(n, k, dtype, layout, permuted)


def problem_values(n: int, k: int, dtype: str, layout: PanelLayout, permuted: bool = False) -> dict[str, Any]:
    """Return the problem values that describe a packed weight."""
    problem = {"n": n, "k": k, "dtype": dtype, "packing_version": VERSION, "rows": sum(layout.rows_of_width)}
    problem |= {f"rows{bits}": rows for bits, rows in zip(WIDTHS, layout.rows_of_width, strict=True)}
    return problem | {"group": layout.group, "zeros": int(layout.zeros), "permuted": int(permuted)}


def _pack_at_once(layer: Layer, scales: Array, sources: Array, groups: Array, layout: PanelLayout) -> Array:
    """Return the bytes of a layer that has 4 bits or 8 throughout. They are those of `_pack_by_block`, sooner."""
    codes, stored = layer.codes.T, groups[:: layout.group]
    if not np.array_equal(sources, np.arange(len(layer.codes))):
        codes = np.take(codes, sources, axis=1)
        codes[:, sources < 0] = layer.zero_points[groups[sources < 0]].T
    zeros = layer.zero_points[stored].T if layout.zeros else None
    data: Array = integer_panels(codes, int(layer.bits[0]), np.ascontiguousarray(scales[stored].T), zeros)
    return data


def _pack_by_block(layer: Layer, all_scales: Array, sources: Array, groups: Array, layout: PanelLayout) -> Array:
    n, halves = layer.shape[0], (1 << (layer.bits - 1)).astype(np.uint8)
    data = np.empty((cdiv(n, PANEL_COLUMNS), layout.panel_bytes), np.uint8)
    block = np.zeros((BLOCK_ROWS, len(data) * PANEL_COLUMNS), np.uint8)
    for index, (bits, codes, scales, zeros) in enumerate(layout.blocks(data)):
        rows = slice(index * BLOCK_ROWS, (index + 1) * BLOCK_ROWS)
        block[:, :n] = layer.codes[sources[rows]]
        if layout.zeros:
            padding = np.flatnonzero(sources[rows] < 0)
            block[padding, :n] = layer.zero_points[groups[rows][padding]]
            zeros[...] = _by_panel(layer.zero_points[groups[rows][:: layout.group]])
        else:  # narrower rows that fill up a block move to the middle of its range
            block += ((1 << (bits - 1)) - halves[groups[rows]])[:, None]
            block[sources[rows] < 0] = 1 << (bits - 1)
        block[:, n:] = 0
        codes[...] = _interleave(block, bits)
        scales[...] = _by_panel(all_scales[groups[rows][:: layout.group]])
    return data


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
