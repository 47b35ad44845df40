from typing import Any


def reference(x: Any) -> dict[str, Any]:
    """Return each output by name. Inputs arrive as NumPy arrays, and they and problem values are passed by name."""
    return {"y": x.T}
