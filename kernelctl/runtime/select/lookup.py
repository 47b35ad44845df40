"""This module finds the config that runs a case, and says why. build/cpp/lookup.h follows the same order in C++."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from kernelctl.errors import InputError
from kernelctl.runtime.select.borrowed import BorrowedSelector
from kernelctl.runtime.select.by_cost import CostModels, CostSelector, UntunedModels
from kernelctl.runtime.select.defaults import Configs, DefaultSelector, Fallbacks
from kernelctl.runtime.select.rejections import Rejections
from kernelctl.runtime.select.selector import Proposal, Query, Selection, Selector
from kernelctl.runtime.select.tables import TableSelector
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import defaults
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import GpuModel

# Under batch invariance, a call sums in the order that it would with this batch. It is large and odd, so that a config
# which can run it can seldom fail to run another, and it fits any dimension of a grid.
PROBE_BATCH = 65535


class Bundled(NamedTuple):
    """A `Bundled` gives what a bundle has in place of the configs that lookup would work out from the manifest."""

    fallbacks: Configs
    cost_models: CostModels
    borrows: Callable[[Problem, GpuModel], bool]  # whether it has the cubins of the configs that lookup can borrow


class Lookup:
    """A `Lookup` asks its selectors in turn, and skips each config that is illegal or has failed verification.

    Under batch invariance, it also skips those that sum in another order than the rest of the batch sizes do.
    """

    def __init__(
        self, manifest: Manifest, tables: Sequence[Table], bundled: Bundled | None = None, plain: "Lookup | None" = None
    ) -> None:
        """`plain` is the lookup of the kernel that this one specialises."""
        self._manifest = manifest
        self.batch_invariant = any(table.batch_invariant for table in tables)
        self.rejections = Rejections(manifest, tables)
        self.tables = TableSelector(manifest, tables, self.rejections)
        borrows = bundled.borrows if bundled else lambda problem, gpu: True
        self.borrowed = borrowed = BorrowedSelector(self.tables, plain.tables if plain else None, borrows)
        self._selectors: list[Selector]
        if bundled:
            self.defaults = DefaultSelector(bundled.fallbacks)
            self._selectors = [borrowed, CostSelector(bundled.cost_models), self.defaults]
        else:
            fallbacks = Fallbacks(manifest, self.rejections, self.batch_invariant)
            self.defaults = DefaultSelector(fallbacks.needed, fallbacks.spares)

            def is_tuned(problem: Problem, gpu: GpuModel) -> bool:
                return self.batch_invariant or self.tables.has_any(problem, gpu) or borrowed.has_any(problem, gpu)

            by_cost = CostSelector(UntunedModels(manifest, self.rejections, is_tuned))
            self._selectors = [borrowed, by_cost, self.defaults]

    def only_defaults(self) -> None:
        """Make this lookup skip the tables and the `cost`, and propose only the fallbacks."""
        self._selectors = [self.defaults]

    def selections(self, case: Case, gpu: GpuModel, sms: int | None) -> Iterator[Selection]:
        """Yield every legal config, the best first, and then raise InputError. `case.gpu` is `gpu` capped to `sms`."""
        manifest = self._manifest
        query = Query(case, gpu, gpu.cap(sms), manifest.lookup_sizes)
        if not self.batch_invariant:
            return self._legal(query)
        # The order of summation is chosen at a fixed batch size, so that it is the same for every real one.
        others = [name for name in manifest.lookup_sizes if name not in manifest.batch_sizes]
        anchor = next(self._legal(Query(at_probe(case), gpu, query.cap, others))).candidate
        return self._legal(query, anchor)

    def configs(self, problem: Problem, gpu: GpuModel) -> list[Candidate]:
        """Return every config, but for the spares, that a call with the problem's compile-time choices can get."""
        return list(dict.fromkeys(chain.from_iterable(each.configs(problem, gpu) for each in self._selectors)))

    def _legal(self, query: Query, anchor: Candidate | None = None) -> Iterator[Selection]:
        """Yield the proposals that may run. With an anchor, only those that sum in its order may, and it comes last."""
        case, target = query.case, query.gpu.target
        proposals = chain.from_iterable(selector.rank(query) for selector in self._selectors)
        last = (Proposal(each, "default", "it keeps the order of summation") for each in [anchor] if each)
        refusals: dict[str, str] = {}
        seen: set[Candidate] = set()
        for candidate, source, reason, entry, is_verified, predicted_us in chain(proposals, last):
            if candidate in seen:
                continue
            tuned = entry if predicted_us is None else None
            if not is_verified and (rejection := self.rejections.against(candidate, case.problem, target)):
                query.passed_over.append(str(rejection))
                refusals.setdefault(candidate.variant.name, str(rejection))
                continue
            seen.add(candidate)
            if self.batch_invariant and (candidate.order is None or candidate.order != (anchor or candidate).order):
                query.passed_over.extend([f"the entry for {tuned} would break batch invariance"] if tuned else [])
                continue
            try:
                plan = make_plan(case, candidate)
            except IllegalConfig as illegal:
                query.passed_over.extend([f"the entry for {tuned} is not legal here: {illegal}"] if tuned else [])
                refusals.setdefault(candidate.variant.name, str(illegal))
                continue
            yield Selection(candidate, plan, source, reason, entry, predicted_us)
        raise self._nothing_runs(case, target, refusals)

    def _nothing_runs(self, case: Case, target: str, refusals: dict[str, str]) -> InputError:
        for default in defaults(self._manifest, target):
            if rejection := self.rejections.against(default, case.problem, target):
                refusals.setdefault(default.variant.name, str(rejection))
        why = "; ".join(f"{variant}: {reason}" for variant, reason in refusals.items())
        supported = dict.fromkeys(name for variant in self._manifest.variants.values() for name in variant.targets)
        kind = "batch-invariant config" if self.batch_invariant else "config"
        advice = "; tune this very problem, or mend the kernel and tune again" if self.rejections else ""
        why = why or f"it needs {' or '.join(supported)}"
        return InputError(f"{case}: no {kind} can run this on {target}: {why}{advice}")


def at_probe(case: Case) -> Case:
    """Return the same call with a batch of PROBE_BATCH. It serves only to judge which configs are legal."""
    return replace(case, problem={**case.problem, **dict.fromkeys(case.manifest.batch_sizes, PROBE_BATCH)})
