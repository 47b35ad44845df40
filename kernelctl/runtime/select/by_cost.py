"""This module selects configs by the manifest's `cost`, where nothing has been tuned."""

from collections.abc import Callable, Iterator

from kernelctl.compiler.occupancy import guessed_occupancy
from kernelctl.runtime.select.entry_group import reaches
from kernelctl.runtime.select.rejections import BuildKey, Rejections, build_key
from kernelctl.runtime.select.selector import Proposal, Query
from kernelctl.spec.fitted.cost_model import cost_model
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.target import GpuModel, all_targets

CostModels = Callable[[Problem, GpuModel], FittedModel | None]


class CostSelector:
    """A `CostSelector` proposes the few configs of a cost model, the cheapest first."""

    def __init__(self, models: CostModels) -> None:
        self._models = models

    def rank(self, query: Query) -> Iterator[Proposal]:
        case = query.case
        if (model := self._models(case.problem, query.gpu)) and reaches(query, model.bounds):
            reason = f"no table covers this problem on {query.gpu.name}, and this config has the least `cost`"
            for entry, us in model.rank(case.scope, query.sizes):
                yield Proposal(entry.candidate, "estimate", reason, predicted_us=us)

    def configs(self, problem: Problem, gpu: GpuModel) -> list[Candidate]:
        return [entry.candidate for entry in model.entries] if (model := self._models(problem, gpu)) else []


class UntunedModels:
    """`UntunedModels` makes a cost model for each target and set of choices that has no table, when first asked.

    Where there is a table, the fallbacks serve what it does not, since `tune` verified those. A variant that has ever
    given a wrong result is left out.
    """

    def __init__(
        self, manifest: Manifest, rejections: Rejections, is_tuned: Callable[[Problem, GpuModel], bool]
    ) -> None:
        self._manifest, self._rejections, self._is_tuned = manifest, rejections, is_tuned
        self._made: dict[BuildKey, FittedModel | None] = {}

    def __call__(self, problem: Problem, gpu: GpuModel) -> FittedModel | None:
        manifest = self._manifest
        if self._is_tuned(problem, gpu):
            return None
        if (key := build_key(manifest, problem, gpu.target)) not in self._made:
            variants = [v for v in manifest.variants_for(gpu.target) if v.cost and not self._rejections.has_any(v)]
            card, choices = all_targets()[gpu.target].card, manifest.choices_of(problem)
            self._made[key] = cost_model(manifest, choices, card, variants, lambda p: guessed_occupancy(p.steps[0]))
        return self._made[key]
