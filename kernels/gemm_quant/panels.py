"""This module lays codes and scales out as panels, from NumPy arrays or from torch tensors on any device."""

import sys
from functools import cache
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array

PANEL_COLUMNS, BLOCK_ROWS = 64, 128


def library_of(array: Any) -> Any:
    """Return the module, NumPy or torch, whose functions take this array."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def take(array: Any, indices: Array, axis: int) -> Any:
    """Return a dense array of the slices with these indices along an axis."""
    if isinstance(array, np.ndarray):
        return np.take(array, indices, axis)
    return array.index_select(axis, library_of(array).as_tensor(indices, device=array.device))


def padded(matrix: Any, multiple: int, axis: int) -> Any:
    """Return a matrix with zeros added, until its extent along an axis is a multiple of this."""
    shape = list(matrix.shape)
    shape[axis] = -shape[axis] % multiple
    if not shape[axis]:
        return matrix
    library = library_of(matrix)
    return library.concatenate([matrix, library.broadcast_to(library.zeros_like(matrix[:1, :1]), shape)], axis)


def alternating(count: int) -> Array:
    """Return the order in which each row of a matrix's first half comes just before its like in the second."""
    return np.arange(count).reshape(2, -1).T.ravel()


def by_block(matrix: Any, blocks: int, rows_of_panel: int = PANEL_COLUMNS) -> Any:
    """Return a matrix of shape [N, any] as [panels, blocks, a panel's share of N, a block's share of the rest]."""
    return matrix.reshape(len(matrix) // rows_of_panel, rows_of_panel, blocks, -1).swapaxes(1, 2)


def integer_panels(codes: Any, bits: int, scales: Any, zeros: Any) -> Any:
    """Return the packed bytes of codes of 4 or 8 bits, which are [N, whole blocks of rows].

    The dense 16-bit `scales` and any `zeros` are [N, stored groups].
    """
    library, blocks = library_of(codes), codes.shape[1] // BLOCK_ROWS
    codes = padded(codes, PANEL_COLUMNS, 0)
    octets = by_block(codes if bits == 8 else codes[0::2] | codes[1::2] * 16, blocks, PANEL_COLUMNS * bits // 8)
    panels = len(octets)
    parts = [take(octets.reshape(panels, blocks, -1), _byte_order(bits), 2)]
    for table, size in ((scales, 2), (zeros, 1)):
        if table is not None:
            entries = by_block(padded(table.view(library.uint8), PANEL_COLUMNS, 0), blocks)
            by_group = entries.reshape(panels, blocks, PANEL_COLUMNS, -1, size).swapaxes(2, 3)
            parts.append(by_group.reshape(panels, blocks, -1))
    return library.concatenate(parts, 2).reshape(panels, -1)


@cache
def _byte_order(bits: int) -> Array:
    """Return where each byte of a packed block's codes lies in [columns or their pairs, rows]."""
    if bits == 4:  # the axes: strip, lane // 4, vector, word in it, byte in a half, lane % 4, half
        return np.arange(4096).reshape(4, 8, 2, 4, 2, 4, 2).transpose(0, 2, 1, 5, 3, 6, 4).ravel()
    # The axes: strip, lane // 4, byte in a half, vector, word in it, lane % 4, half.
    return np.arange(8192).reshape(4, 8, 2, 4, 4, 4, 2).transpose(0, 3, 1, 5, 4, 6, 2).ravel()
