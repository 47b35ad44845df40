"""This module selects configs that were tuned for a similar kernel: the plain one, or one with other choices."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from kernelctl.runtime.select.entry_group import EntryGroup, Ranked
from kernelctl.runtime.select.selector import Proposal, Query
from kernelctl.runtime.select.tables import TableSelector
from kernelctl.spec.manifest.model import Candidate, Problem
from kernelctl.spec.manifest.specialize import config_for
from kernelctl.spec.target import GpuModel


class BorrowedSelector:
    """A `BorrowedSelector` proposes a kernel's own configs, and those of the kernels that it borrows from."""

    def __init__(
        self, own: TableSelector, plain: TableSelector | None, borrows: Callable[[Problem, GpuModel], bool]
    ) -> None:
        """`plain` has the entries of the kernel that this one specialises, which are of use if its sizes are alike."""
        is_alike = plain and plain.manifest.lookup_sizes == own.manifest.lookup_sizes
        self._own, self._plain, self._borrows = own, plain if is_alike else None, borrows

    def rank(self, query: Query) -> Iterator[Proposal]:
        """Yield the kernel's own proposals, and then the borrowed ones.

        What a similar kernel has measured or predicts for this very problem comes before the same GPU model's
        neighbours.
        """

        def tuned_on(gpu: GpuModel) -> Iterator[Proposal]:
            for lender, group in self._groups(query.case.problem, query.gpu):
                if group.gpu.name == gpu.name and not group.estimated:
                    yield from self._proposals(lender, group, group.tuned(query))

        yield from self._own.rank(query, before_neighbours=tuned_on)
        yield from tuned_on(query.gpu)
        for lender, group in self._groups(query.case.problem, query.gpu):
            yield from self._proposals(lender, group, chain(group.tuned(query), group.neighbours(query)))

    def configs(self, problem: Problem, gpu: GpuModel) -> list[Candidate]:
        entries = (entry for _, group in self._groups(problem, gpu) for entry in group.all_entries)
        borrowed = (config_for(self._own.manifest, entry.candidate) for entry in entries)
        return [*self._own.configs(problem, gpu), *filter(None, borrowed)]

    def has_any(self, problem: Problem, gpu: GpuModel) -> bool:
        """Return whether there is any table to borrow from."""
        return any(self._groups(problem, gpu))

    def lent(self, problem: Problem, target: str) -> list[list[EntryGroup]]:
        """Return the groups of each lender in turn, for all of a target's GPU models."""
        return [lender.groups_of(choices, target) for lender, choices in self._lenders(problem, target)]

    def _lenders(self, problem: Problem, target: str) -> Iterator[tuple[TableSelector, Problem]]:
        """Yield the tables that a problem may borrow from, each with a set of choices that it has.

        Those that keep the manifest's earlier choices come first.
        """
        keys = self._own.manifest.problem
        for lender in filter(None, (self._own, self._plain)):
            found = {}
            for choices in lender.tuned_choices(target):
                changes = {name: (problem[name], value) for name, value in choices.items() if value != problem[name]}
                if all(pair in keys[name].borrows for name, pair in changes.items()):
                    found[tuple(name in changes for name in choices)] = choices
            yield from ((lender, found[key]) for key in sorted(found) if any(key) or lender is not self._own)

    def _groups(self, problem: Problem, gpu: GpuModel) -> Iterator[tuple[TableSelector, EntryGroup]]:
        for lender, choices in self._lenders(problem, gpu.target) if self._borrows(problem, gpu) else ():
            yield from ((lender, group) for group in lender.groups_for(choices, gpu))

    def _proposals(self, lender: TableSelector, group: EntryGroup, ranked: Iterable[Ranked]) -> Iterator[Proposal]:
        kernel = "" if lender is self._own else f"the plain {lender.manifest.name} "
        for entry, model, us in ranked:
            if config := config_for(self._own.manifest, entry.candidate):
                reason = f"{'predicted' if model else 'chosen'} for {kernel}{model or entry} on {group.gpu.name}"
                yield Proposal(config, "borrowed", reason, predicted_us=us)
