"""This module lets a caller supply a case's inputs and expected outputs, in place of those that the manifest makes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol

from kernelctl.device.host_arrays import Array
from kernelctl.spec.manifest.model import Manifest, Problem
from kernelctl.spec.problem import Case


class CaseArrays(NamedTuple):
    """`CaseArrays` holds what a worker is sent for one case. The manifest makes whatever it lacks."""

    inputs: Mapping[str, Array] = {}
    expected: Mapping[str, Array] = {}  # as a Python reference returns them


NO_ARRAYS = CaseArrays()


class CaseData(Protocol):
    """A `CaseData` makes the arrays of any problem of one kernel. It stays in the caller's process."""

    has_reference: bool

    def arrays(self, problem: Problem) -> CaseArrays:
        """Return the problem's arrays, or raise InputError if they cannot be made."""

    def digest(self, problem: Problem) -> str:
        """Return a hash of the problem's arrays, or of the reason why there are none."""


@dataclass(frozen=True, eq=False)
class ManifestWithData(Manifest):
    """A `ManifestWithData` is a manifest whose cases are checked on a caller's data. Pickling leaves that out."""

    case_data: CaseData | None = field(default=None, kw_only=True)

    @staticmethod
    def of(manifest: Manifest, case_data: CaseData | None, **changes: Any) -> "ManifestWithData":
        """Return a copy of a manifest, with the data and with any fields changed."""
        values = {each.name: getattr(manifest, each.name) for each in fields(Manifest)}
        return ManifestWithData(**values | changes, case_data=case_data)

    @property
    def checked(self) -> str:
        return "reference" if self.case_data and self.case_data.has_reference else super().checked

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "case_data": None}


def case_data_of(manifest: Manifest) -> CaseData | None:
    """Return the caller's data for a kernel, if there is any."""
    return manifest.case_data if isinstance(manifest, ManifestWithData) else None


def arrays_for(case: Case) -> CaseArrays:
    """Return the arrays that the caller supplies for a case. They are empty unless its manifest has data."""
    data = case_data_of(case.manifest)
    return data.arrays(case.problem) if data else NO_ARRAYS
