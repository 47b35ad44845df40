"""This module finds where an output differs from the reference, by the same rule as `compare` in harness.cu."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.measure.worker.reference import CHECKED, UNCHANGED
from kernelctl.wording import counted

MAX_ELEMENTS, MAX_RUNS = 8, 6  # that are listed for one output, and for one of its axes


@dataclass(frozen=True)
class CheckedOutput:
    """A `CheckedOutput` is an output's values after a launch, beside those that the reference gives."""

    name: str
    got: Array
    before: Array
    expected: Array
    marks: Array | None
    scale: Array | None
    relative: float
    of_scale: float
    is_poisoned: bool  # whether `before` holds values that show an unwritten element

    @cached_property
    def _is_untouched(self) -> Array:
        return np.asarray((self.got == self.before) | (np.isnan(self.got) & np.isnan(self.before)))

    @cached_property
    def _errors(self) -> Array:
        wide = np.result_type(self.got, np.float64)
        with np.errstate(invalid="ignore"):
            return np.asarray(np.abs(self.got.astype(wide) - self.expected))

    @cached_property
    def differs(self) -> Array:
        """Return whether each element is wrong or unwritten."""
        got, want = self.got, self.expected
        passes = got == want
        if got.dtype.kind in "fc":
            with np.errstate(invalid="ignore"):
                bound = self.relative * np.abs(want.astype(np.result_type(want, np.float64)))
                bound = bound + self.of_scale * (1 if self.scale is None else self.scale)
                passes = passes | (np.isfinite(want) & (self._errors <= bound)) | (np.isnan(want) & np.isnan(got))
        marks = CHECKED if self.marks is None else self.marks
        return np.asarray(((marks == CHECKED) & ~passes) | ((marks == UNCHANGED) & ~self._is_untouched))

    def to_json(self) -> dict[str, Any]:
        """Return how many elements differ, the indices along each axis at which any does, and the first few."""
        differs, axes = self.differs, range(self.got.ndim)
        unwritten = differs & self._is_untouched & self.is_poisoned
        errors = self._errors[
            np.isfinite(self._errors) & (True if self.marks is None else self.marks == CHECKED) & ~unwritten
        ]
        first = [np.unravel_index(offset, differs.shape) for offset in np.flatnonzero(differs)[:MAX_ELEMENTS]]
        return {
            "name": self.name,
            "shape": list(differs.shape),
            "elements": differs.size,
            "differ": int(differs.sum()),
            "unwritten": int(unwritten.sum()),
            "largest_error": float(errors.max()) if errors.size else None,
            "axes": [_runs(differs.any(tuple(other for other in axes if other != axis))) for axis in axes],
            "first": [
                {"index": list(map(int, at)), "got": None if unwritten[at] else str(self.got[at])}
                | {"expected": str((self.before if self._must_stay(at) else self.expected)[at])}
                for at in first
            ],
        }

    def _must_stay(self, index: tuple[Any, ...]) -> bool:
        return self.marks is not None and bool(self.marks[index] == UNCHANGED)


def _runs(flags: Any) -> str:
    """Return the indices that are set, as in `3, 64..127`."""
    if flags.size and flags.all():
        return "all"
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    runs = [str(start) if end == start + 1 else f"{start}..{end - 1}" for start, end in edges[:MAX_RUNS]]
    return ", ".join(runs) + (f" and {counted(len(edges) - MAX_RUNS, 'more run')}" if len(edges) > MAX_RUNS else "")
