"""This module defines what the tuner asks of a verifier, and what a run with no GPU can answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from kernelctl.measure.results import Cause, Fault
from kernelctl.runtime.select.rejections import Rejections
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate, Manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.spec.tables.table import Table
from kernelctl.spec.tables.verified import VerifiedConfig
from kernelctl.spec.target import GpuModel
from kernelctl.spec.workload import Task


class KernelTables(NamedTuple):
    """`KernelTables` is what a run knows of one kernel before it starts."""

    manifest: Manifest
    gpu: GpuModel
    own: Table  # the one that the run writes
    others: Sequence[Table]  # those that lookup may read with it
    tasks: Sequence[Task]
    batch_invariant: bool


class Failure(NamedTuple):
    """A `Failure` is a config's fault at a case."""

    case: Case
    config: Candidate
    fault: Fault


@dataclass
class Findings:
    """`Findings` holds what verification has yet to write to a table or beside it, and what to tell the user."""

    rejected: list[Rejection] = field(default_factory=list)
    cleared: list[Rejection] = field(default_factory=list)
    untuned: list[Failure] = field(default_factory=list)  # each config's first, of those at sizes that were not tuned
    refuted: list[Failure] = field(default_factory=list)  # those that keep a config from the problems that it won too
    requirements: dict[str, str] = field(default_factory=dict)  # by variant, a `require` that would describe those
    unchecked: list[Candidate] = field(default_factory=list)  # fallbacks whose variant could run no case that was tried
    verified: list[VerifiedConfig] = field(default_factory=list)  # the configs that have passed all their checks

    def extend(self, other: "Findings") -> None:
        self.rejected += other.rejected
        self.cleared += other.cleared
        self.untuned += other.untuned
        self.refuted += other.refuted
        self.requirements |= other.requirements
        self.unchecked += other.unchecked
        self.verified += other.verified

    def to_json(self) -> list[dict[str, Any]]:
        """Return a row for each config that failed at a size that was not tuned."""
        return [
            {"problem": dict(case.problem), **config.to_json(), "cause": fault.cause, "reason": fault.detail}
            | {"require": self.requirements.get(config.variant.name)}
            for case, config, fault in self.untuned
        ]


class Verifier:
    """A `Verifier` keeps one kernel's wrong configs from being served. This base class can run nothing."""

    def __init__(self, tables: KernelTables) -> None:
        self._tables, self._manifest = tables, tables.manifest
        self._stored = Rejections(tables.manifest, [tables.own, *tables.others])

    def known_faults(self, case: Case, axis: str | None = None) -> Mapping[Candidate, Fault]:
        """Return the configs that may not win at a case, or along one of its axes, since they were found wrong."""
        configs = {each.candidate for table in (self._tables.own, *self._tables.others) for each in table.rejected}
        found = (self._stored.against(config, case.problem, case.gpu.target) for config in configs)
        return {rejection.candidate: fault_of(rejection) for rejection in found if rejection}

    def rejected_configs(self, case: Case) -> Mapping[Candidate, Fault]:
        """Return the configs that have been found wrong at any size, with the case's compile-time choices."""
        return self.known_faults(case)

    def verify_selector(
        self, case: Case, entries: Sequence[Entry], failures: Sequence[Failure]
    ) -> dict[Candidate, Fault]:
        """Verify the configs of a fitted selector, and return those that fail."""
        return {}

    def verify_range(self, entries: Sequence[Entry]) -> dict[Candidate, Fault]:
        """Verify the entries of a range, and return the configs that fail along it."""
        return {}

    def verify(self, case: Case, entries: Sequence[Entry], failures: Sequence[Failure]) -> None:
        """Record the failures that tuning a case met, and verify its winners and the fallbacks at other sizes."""

    def verify_table(self) -> None:
        """Verify all that the table can serve."""

    def take_findings(self) -> Findings:
        """Return what has been found since the last call."""
        return Findings()


def fault_of(rejection: Rejection) -> Fault:
    return Fault(cast("Cause", rejection.cause), f"{rejection} in an earlier run; --fresh checks it again")
