"""This module tells whether a call needs a gradient, without importing torch."""

from collections.abc import Iterable
from typing import Any


def requires_grad(values: Iterable[Any], tensor: Any) -> bool:
    """`tensor` is torch's class."""
    for value in values:
        if isinstance(value, tensor):
            if value.requires_grad:
                return True
        elif isinstance(value, (tuple, list)) and requires_grad(value, tensor):
            return True
    return False
