"""This module defines a table's record of a config that gave a wrong result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue
from kernelctl.spec.entry import Entry, read_candidate
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.padding import describe_padded, read_padding
from kernelctl.spec.problem import read_problem


@dataclass(frozen=True)
class Rejection:
    """A `Rejection` says that a config failed verification at a problem."""

    problem: Problem
    candidate: Candidate
    cause: str
    sms: int | None = None
    evidence: str | None = None  # a hash of the cubins, launch, inputs, reference and tolerance that it failed with
    padding: Mapping[str, int] = field(default_factory=dict)  # of the tensors that it failed on

    @property
    def key(self) -> tuple[Any, ...]:
        """Return what identifies the rejection within its table, and orders it there."""
        return (str(self.candidate), *self.problem.values(), bool(self.padding))

    def refutes(self, manifest: Manifest, entry: Entry) -> bool:
        """Return whether the entry's config failed at the entry's own problem, or anywhere along its range's axis.

        A failure on padded tensors counts at any size, since lookup does not go by strides.
        """
        if entry.candidate != self.candidate:
            return False
        axis, sizes = entry.size_range and entry.size_range.axis, () if self.padding else manifest.lookup_sizes
        names = (name for name in (*manifest.choices, *sizes) if name != axis)
        return all(entry.problem[name] == self.problem[name] for name in names)

    def __str__(self) -> str:
        return f"{self.candidate} failed verification ({self.cause}) at {describe_padded(self.problem, self.padding)}"

    def to_json(self) -> dict[str, Any]:
        row = {"problem": dict(self.problem), "sms": self.sms, **self.candidate.to_json()}
        row |= {"padding": dict(self.padding) or None, "cause": self.cause, "evidence": self.evidence}
        return {key: value for key, value in row.items() if value is not None}


def read_rejection(manifest: Manifest, row: DocValue) -> Rejection | None:
    """Return the rejection in a row of a table, or None if the manifest no longer has its config to serve."""
    fields = row.fields(["problem", "variant", "config", "cause"], ["sms", "evidence", "padding"])
    problem, cause = read_problem(manifest, fields["problem"]), fields["cause"].text()
    sms = fields["sms"].integer(1) if "sms" in fields else None
    evidence = fields["evidence"].text().lower() if "evidence" in fields else None
    variant = manifest.variants.get(fields["variant"].text())
    # Taking a param out of the manifest does not mend the configs that remain.
    config = {name: value for name, value in fields["config"].pairs().items() if variant and name in variant.params}
    try:
        candidate = read_candidate(manifest, fields["variant"], fields["config"].holding(config))
        padding = read_padding(manifest, fields["padding"]) if "padding" in fields else {}
    except InputError:
        return None
    return Rejection(problem, candidate, cause, sms, evidence, padding)
