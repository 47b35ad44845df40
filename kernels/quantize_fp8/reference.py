"""This reference casts in NumPy with the same float32 operations, so that results match bit for bit."""

from typing import Any

import numpy as np


def quantize(x: Any, block_rows: int) -> dict[str, Any]:
    """Return the scaled values, which the tuner rounds to e4m3, and the scales."""
    m, k = x.shape
    padded = np.pad(x, [(0, -m % block_rows), (0, -k % 128)])
    blocks = padded.reshape(len(padded) // block_rows, block_rows, padded.shape[1] // 128, 128)
    scales = np.maximum(np.abs(blocks).max(axis=(1, 3)), np.float32(1e-4)) / np.float32(448)
    scaled = blocks * (np.float32(1) / scales)[:, None, :, None]
    return {"q": scaled.reshape(padded.shape)[:m, :k], "scales": scales}
