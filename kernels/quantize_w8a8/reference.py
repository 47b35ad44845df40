"""This reference casts in NumPy with the same float32 operations, so that results match bit for bit."""

from typing import Any

import numpy as np


def quantize(
    x: Any, q_dtype: str, per_row: int, zero_points: int, scale: Any = None, zero_point: Any = None
) -> dict[str, Any]:
    """Return the values, which for e4m3 the tuner rounds, and any scales and zero points that were not given."""
    x, one = x.astype(np.float32), np.float32(1)
    results = {}
    if scale is None:
        axis = 1 if per_row else None
        low, high = x.min(axis, keepdims=True, initial=0), x.max(axis, keepdims=True, initial=0)
        span, steps = (high - low, 255) if zero_points else (np.maximum(high, -low), 127 if q_dtype == "i8" else 448)
        scale = results["scales"] = np.maximum(span, np.float32(1e-30)) / np.float32(steps)
        if zero_points:
            zero_point = results["zeros"] = (-128 - np.rint(low * (one / scale))).astype(np.int32)
    scaled = x * (one / scale)
    if q_dtype == "e4m3":
        return results | {"q": np.clip(scaled, -448, 448)}
    return results | {"q": np.clip(np.rint(scaled) + (zero_point if zero_points else 0), -128, 127).astype(np.int8)}
