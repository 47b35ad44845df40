"""This module pairs each value of a file with its place there, so that every error names the file and the key."""

import math
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kernelctl.errors import InputError, unknown
from kernelctl.spec import yaml_text

T = TypeVar("T")
IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_GROUPED = re.compile(r"[0-9]{1,3}([,.'\s][0-9]{3})+")


def match(typed: object, options: Iterable[T]) -> T | None:
    """Return the option that equals the typed text, or else the only one that differs just in letter case."""
    wanted = str(int(typed) if isinstance(typed, bool) else typed).strip()
    alike = [option for option in options if str(option).casefold() == wanted.casefold()]
    exact = [option for option in alike if str(option) == wanted]
    return exact[0] if exact else alike[0] if len(alike) == 1 else None


@dataclass(frozen=True)
class DocValue:
    """A `DocValue` is a value from a file, with the file's name and the path of keys that leads to it.

    Its methods return the value as one type, or raise an InputError that names the place.
    """

    value: Any
    file: str
    path: str = ""

    @staticmethod
    def read(path: Path, has_sizes: bool = False) -> "DocValue":
        """Return the document in a YAML file. See `yaml_text.load` for `has_sizes`."""
        return DocValue(yaml_text.load(path, has_sizes), str(path))

    @property
    def place(self) -> str:
        """Return the file and the key, as messages give them."""
        return f"{self.file}: {self.path}" if self.path else self.file

    def error(self, message: str) -> InputError:
        """Return an error about this value, for the caller to raise."""
        return InputError(f"{self.place}: {message}")

    def holding(self, value: Any) -> "DocValue":
        """Return another value in the same place."""
        return DocValue(value, self.file, self.path)

    def child(self, key: object, value: Any) -> "DocValue":
        """Return a value that lies under one of this mapping's keys."""
        return DocValue(value, self.file, f"{self.path}.{key}" if self.path else str(key))

    def expected(self, what: str) -> InputError:
        """Return an error that says what should be here, and what is."""
        found = "nothing" if self.value is None else repr(self.value)
        return self.error(f"expected {what}, found {found if len(found) <= 60 else found[:57] + '...'}")

    def pairs(self) -> dict[Any, Any]:
        """Return the value as a mapping. A key with nothing under it holds an empty one."""
        if not isinstance(self.value, dict | None):
            raise self.expected("a mapping")
        return self.value or {}

    def named(self) -> dict[str, "DocValue"]:
        """Return a mapping whose keys are identifiers that the author chooses."""
        return {self.holding(key).identifier(): self.child(key, value) for key, value in self.pairs().items()}

    def fields(self, required: Collection[str] = (), optional: Collection[str] = (), what: str = "key") -> "DocMapping":
        """Return a mapping whose keys must be among those given, in any letter case."""
        found = DocMapping(self)
        known = [*required, *optional]
        for typed, value in self.pairs().items():
            key = typed if typed in known else match(typed, known)
            if key is None:
                raise self.error(unknown(what, typed, known))
            if key in found:
                raise self.error(f"duplicate key {key!r}")
            found[key] = self.child(key, value)
        if missing := [key for key in required if key not in found]:
            raise self.error(f"missing {what} {missing[0]!r}")
        return found

    def elements(self) -> list["DocValue"]:
        """Return the value as a list. A lone value counts as a list of one, and nothing as an empty one."""
        if not isinstance(self.value, list):
            return [] if self.value is None else [self]
        return [DocValue(value, self.file, f"{self.path}[{index}]") for index, value in enumerate(self.value)]

    def text(self) -> str:
        """Return the value as text that is not blank, without the spaces around it."""
        if not isinstance(self.value, str) or not self.value.strip():
            raise self.expected("text")
        return self.value.strip()

    def identifier(self) -> str:
        """Return the value as a name of at most 64 letters, digits and underscores."""
        if not isinstance(self.value, str) or not IDENTIFIER.fullmatch(self.value):
            raise self.expected("a name of letters, digits and underscores")
        return self.value

    def integer(self, least: int = 0) -> int:
        """Return the value as a whole number that fits in 64 bits."""
        value = self.value
        if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]+(_[0-9]+)*\s*", value) and len(value) < 30:
            value = int(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, str) and _GROUPED.fullmatch(value):
            raise self.expected("a whole number with no thousands separator")
        if type(value) is not int or not least <= value < 1 << 63:
            raise self.expected(f"a whole number of at least {least}")
        return value

    def number(self) -> float:
        """Return the value as a finite number."""
        with suppress(ValueError, OverflowError):
            if type(self.value) in (int, float, str) and math.isfinite(value := float(self.value)):
                return value
        raise self.expected("a number")

    def flag(self) -> bool:
        """Return the value as a boolean."""
        if not isinstance(self.value, bool):
            raise self.expected("true or false")
        return self.value

    def choice(self, options: Collection[T], what: str = "value") -> T:
        """Return the option that the value names, in any letter case."""
        chosen = match(self.value, options)
        if chosen is None:
            raise self.error(unknown(what, self.value, options))
        return chosen

    def check_format(self, newest: int) -> None:
        """Refuse a format newer than `newest`. Call this first, since a newer format may have unknown keys."""
        key = match("format", self.pairs())
        if key is not None and (found := self.child(key, self.value[key]).integer(1)) > newest:
            raise self.error(f"format {found} is newer than this kernelctl reads (format {newest}); upgrade kernelctl")


class DocMapping(dict[str, DocValue]):
    """A `DocMapping` holds the values of one mapping. An absent key reads as an empty value in the right place."""

    def __init__(self, parent: DocValue) -> None:
        super().__init__()
        self.parent = parent

    def __missing__(self, key: str) -> DocValue:
        return self.parent.child(key, None)
