"""This module defines the report of what `swap` did to a model."""

import re
from dataclasses import dataclass, field


@dataclass(repr=False)
class SwapReport:
    """A `SwapReport` says what now runs on kernelctl, and what was left and why. Each part is keyed by module name."""

    replaced: dict[str, str] = field(default_factory=dict)  # the operator that the module calls
    fused: dict[str, str] = field(default_factory=dict)  # which of the module's layers run as one GEMM
    left: dict[str, str] = field(default_factory=dict)  # the reason

    def __repr__(self) -> str:
        parts = {"Replaced": self.replaced, "Fused": self.fused, "Left": self.left}
        grouped = {title: _grouped(part) for title, part in parts.items() if part}
        width = max((len(name) for rows in grouped.values() for name, _, _ in rows), default=0)
        lines = []
        for title, rows in grouped.items():
            lines += [title, *(f"{count:5}  {name:{width}}  {text}" for name, count, text in rows)]
        return "\n".join(lines) or "The model has no linear, expert or attention layers."


def _grouped(part: dict[str, str]) -> list[tuple[str, int, str]]:
    """Return a name, a count and a text for each set of modules that differ only in their layers' numbers."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, text in part.items():
        groups.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text), []).append(name)
    return [
        ((pattern if len(names) > 1 else names[0]) or "(the model)", len(names), text)
        for (pattern, text), names in groups.items()
    ]
