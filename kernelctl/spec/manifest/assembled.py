"""This module builds values out of parts from several places, each of which remembers where it was written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelctl.spec.document import DocValue, match


@dataclass(frozen=True)
class AssembledValue(DocValue):
    """An `AssembledValue` is a mapping, a list or a struct whose parts have their own files and keys."""

    parts: Mapping[Any, DocValue] = field(default_factory=dict)

    def child(self, key: object, value: Any) -> DocValue:
        written = key if key in self.parts else match(key, self.parts)
        return super().child(key, value) if written is None else self.parts[written]

    def elements(self) -> list[DocValue]:
        return list(self.parts.values()) if isinstance(self.value, list) else super().elements()


def assemble_mapping(place: DocValue, parts: Mapping[Any, DocValue]) -> DocValue:
    """Return a mapping of the parts, which stands where `place` does."""
    return AssembledValue({key: part.value for key, part in parts.items()}, place.file, place.path, parts)


def assemble_list(place: DocValue, parts: Sequence[DocValue]) -> DocValue:
    """Return a list of the parts, which stands where `place` does."""
    return AssembledValue([part.value for part in parts], place.file, place.path, dict(enumerate(parts)))


def parts_of(item: DocValue) -> dict[Any, DocValue]:
    """Return a mapping's values with their places, under the keys as they were typed."""
    return {key: item.child(key, value) for key, value in item.pairs().items()}


def keys_of(item: DocValue) -> dict[Any, DocValue]:
    """Return a mapping's values under lower-case keys. This is for the format's own keys, which may be in any case."""
    found: dict[Any, DocValue] = {}
    for typed, part in parts_of(item).items():
        if found.setdefault(key := typed.strip().casefold() if isinstance(typed, str) else typed, part) is not part:
            raise item.error(f"duplicate key {key!r}")
    return found
