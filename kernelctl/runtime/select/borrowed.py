"""This module selects configs that were tuned for a similar kernel: the plain one, or the first of a choice."""

from collections.abc import Iterator

from kernelctl.runtime.select.selector import Proposal, Query
from kernelctl.runtime.select.tables import EntryGroup, TableSelector, is_near
from kernelctl.spec.manifest.model import Candidate, Problem
from kernelctl.spec.target import GpuModel


class BorrowedSelector:
    """A `BorrowedSelector` adds other kernels' configs to a kernel's own. They need compiling, so a bundle has none."""

    def __init__(self, own: TableSelector, plain: TableSelector | None) -> None:
        """`plain` has the entries of the kernel that this one specialises, if it does."""
        self._own, self._plain = own, plain

    def rank(self, query: Query) -> Iterator[Proposal]:
        """Yield the kernel's own proposals, and then the borrowed ones.

        An own neighbour that is far away gives way to what a similar kernel has for these sizes on that GPU model.
        """
        own = self._own.rank(query)
        for proposal in own:
            if proposal.entry and proposal.predicted_us is None and not is_near(query, proposal.entry):
                yield from self._borrowed(query, near_on=proposal.entry.gpu)
                yield proposal
                yield from own
            else:
                yield proposal
        yield from self._borrowed(query)

    def configs(self, problem: Problem, gpu: GpuModel) -> list[Candidate]:
        entries = (entry for _, group in self._groups(problem, gpu) for entry in group.all_entries)
        return [*self._own.configs(problem, gpu), *(self._as_own(entry.candidate) for entry in entries)]

    def has_any(self, problem: Problem, gpu: GpuModel) -> bool:
        """Return whether there is any table to borrow from."""
        return any(self._groups(problem, gpu))

    def _borrowed(self, query: Query, near_on: GpuModel | None = None) -> Iterator[Proposal]:
        """Yield the other kernels' configs or, given a GPU model, only its measured ones that suit the sizes."""
        for donor, group in self._groups(query.case.problem, query.gpu):
            if near_on and (group.estimated or group.gpu.name != near_on.name):
                continue
            kernel = "" if donor is self._own else f"the plain {donor.manifest.name} "
            for entry, model, us in group.rank(query):
                if near_on and not model and not is_near(query, entry):
                    break
                reason = f"{'predicted' if model else 'chosen'} for {kernel}{model or entry} on {group.gpu.name}"
                yield Proposal(self._as_own(entry.candidate), "borrowed", reason, predicted_us=us)

    def _groups(self, problem: Problem, gpu: GpuModel) -> Iterator[tuple[TableSelector, EntryGroup]]:
        keys = self._own.manifest.problem
        usual = {**problem, **{name: key.choices[0] for name, key in keys.items() if key.borrows}}
        for donor in filter(None, (self._own, self._plain)):
            for alike in [problem] * (donor is not self._own) + [usual] * (usual != problem):
                yield from ((donor, group) for group in donor.groups_for(alike, gpu))

    def _as_own(self, candidate: Candidate) -> Candidate:
        return Candidate(self._own.manifest.variants[candidate.variant.name], candidate.config)
