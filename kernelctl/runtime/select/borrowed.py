"""This module selects configs that were tuned for a similar kernel: the plain one, or the first of a choice."""

from collections.abc import Iterator

from kernelctl.runtime.select.selector import Proposal, Query
from kernelctl.runtime.select.tables import EntryGroup, TableSelector
from kernelctl.spec.manifest.model import Candidate, Problem
from kernelctl.spec.target import GpuModel


class BorrowedSelector:
    """A `BorrowedSelector` proposes other kernels' entries. They must be compiled anew, so a bundle has none."""

    def __init__(self, own: TableSelector, plain: TableSelector | None) -> None:
        """`plain` has the entries of the kernel that this one specialises, if it does."""
        self._own, self._plain = own, plain

    def rank(self, query: Query) -> Iterator[Proposal]:
        for donor, group in self._groups(query.case.problem, query.gpu):
            kernel = "" if donor is self._own else f"the plain {donor.manifest.name} "
            for entry, model, us in group.rank(query):
                reason = f"{'predicted' if model else 'chosen'} for {kernel}{model or entry} on {group.gpu.name}"
                yield Proposal(self._as_own(entry.candidate), "borrowed", reason, predicted_us=us)

    def configs(self, problem: Problem, gpu: GpuModel) -> list[Candidate]:
        return [self._as_own(entry.candidate) for _, group in self._groups(problem, gpu) for entry in group.all_entries]

    def has_any(self, problem: Problem, gpu: GpuModel) -> bool:
        """Return whether there is any table to borrow from."""
        return any(self._groups(problem, gpu))

    def _groups(self, problem: Problem, gpu: GpuModel) -> Iterator[tuple[TableSelector, EntryGroup]]:
        keys = self._own.manifest.problem
        usual = {**problem, **{name: key.choices[0] for name, key in keys.items() if key.borrows}}
        for donor in filter(None, (self._own, self._plain)):
            for alike in [problem] * (donor is not self._own) + [usual] * (usual != problem):
                yield from ((donor, group) for group in donor.groups_for(alike, gpu))

    def _as_own(self, candidate: Candidate) -> Candidate:
        return Candidate(self._own.manifest.variants[candidate.variant.name], candidate.config)
