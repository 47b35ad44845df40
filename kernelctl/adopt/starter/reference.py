from typing import Any


def reference(x: Any) -> dict[str, Any]:
    """Takes inputs as NumPy arrays, and problem values, by name. Returns each output by name."""
    return {"y": x.T}
