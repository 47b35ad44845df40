"""This module defines what a selector is asked, and what it answers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate, Problem
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.spec.target import GpuModel

Source = Literal["exact", "predicted", "neighbour", "borrowed", "estimate", "default"]


@dataclass(frozen=True)
class Query:
    """A `Query` asks which configs suit a case."""

    case: Case  # its GPU is `gpu`, capped to `cap` SMs
    gpu: GpuModel
    cap: int | None
    sizes: Sequence[str]  # the sizes that the answer may depend on
    passed_over: list[str] = field(default_factory=list)  # why each better choice was not made


class Proposal(NamedTuple):
    """A `Proposal` is a selector's suggestion, which lookup has yet to find legal."""

    candidate: Candidate
    source: Source
    reason: str
    entry: Entry | None = None
    is_verified: bool = False  # the config was measured at this very problem, or along this very range
    predicted_us: float | None = None


class Selector(Protocol):
    """A `Selector` is one source of configs, such as the tables or the defaults."""

    def rank(self, query: Query) -> Iterator[Proposal]:
        """Yield configs for the query, the best first."""

    def configs(self, problem: Problem, gpu: GpuModel) -> Iterable[Candidate]:
        """Return the configs to load ahead of any call that has the problem's compile-time choices."""


@dataclass(frozen=True)
class Selection:
    """A `Selection` is a config that is legal for a case, with its plan and where it came from."""

    candidate: Candidate
    plan: Plan
    source: Source
    reason: str
    entry: Entry | None = None
    predicted_us: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {**self.candidate.to_json(), "source": self.source, "reason": self.reason}
