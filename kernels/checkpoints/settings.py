"""This module reads a checkpoint's quantisation settings, and refuses values that cannot be run."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kernelctl.errors import InputError

_compile = lru_cache(1 << 16)(re.compile)  # a config may have a pattern for each layer, and `re` keeps only 512


@dataclass(frozen=True)
class Settings:
    """A `Settings` is one object of the quantisation config. Its errors name the tensor that is being read."""

    values: Mapping[str, Any]
    subject: str
    path: str = ""

    def error(self, message: str) -> InputError:
        return InputError(f"{self.subject} cannot be read: {message}")

    def get(self, names: Sequence[str], allowed: Sequence[Any], default: Any = None) -> Any:
        """Return a setting, under the first of its names that the config has. It must be one of `allowed`."""
        name, value = self._find(names)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        if value is default is not None or any(value == option and type(value) is type(option) for option in allowed):
            return value
        raise self._refuse(name, value, " or ".join(map(str, allowed)))

    def section(self, name: str) -> "Settings":
        """Return an object inside this one, which is empty if it is missing."""
        values = self._checked(name, {}, lambda value: isinstance(value, dict), "an object")
        return Settings(values, self.subject, f"{self.path}{name}.")

    def names(self, name: str) -> list[str]:
        """Return a list of names or patterns, which is empty if it is missing."""
        found: list[str] = self._checked(
            name, [], lambda value: isinstance(value, list) and set(map(type, value)) <= {str}, "a list of names"
        )
        return found

    def group_size(self, names: Sequence[str], k: int) -> int:
        """Return how many of K rows share a scale."""
        name, value = self._find(names)
        if type(value) is not int or not (value == -1 or value > 0):
            raise self._refuse(name, value, "-1 or a positive integer")
        return k if value == -1 else min(value, k)

    def matches(self, pattern: str, layer: str) -> bool:
        """Return whether one of the config's regular expressions matches the start of a layer's name."""
        try:
            return _compile(pattern).match(layer) is not None
        except (re.error, OverflowError, RecursionError) as error:
            raise self.error(f"the config's pattern {pattern!r:.200} is no regular expression: {error}") from None

    def _checked(self, name: str, default: Any, is_right: Callable[[Any], bool], expected: str) -> Any:
        if (value := self.values.get(name)) is not None and not is_right(value):
            raise self._refuse(name, value, expected)
        return default if value is None else value

    def _find(self, names: Sequence[str]) -> tuple[str, Any]:
        return next(((name, self.values[name]) for name in names if name in self.values), (names[0], None))

    def _refuse(self, name: str, value: Any, expected: str) -> InputError:
        found = "is missing" if value is None else f"is {value!r:.60}"
        return self.error(f"the config's {self.path}{name} {found}; expected {expected}")
