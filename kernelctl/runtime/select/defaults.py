"""This module selects configs for the problems that no entry serves."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from kernelctl.runtime.select.rejections import Rejections
from kernelctl.runtime.select.selector import Proposal, Query
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.space import defaults, legal_for_some_size, open_requirements
from kernelctl.spec.target import GpuModel

Configs = Callable[[Problem, GpuModel], Iterable[Candidate]]


class DefaultSelector:
    """A `DefaultSelector` proposes the fallbacks, and after them any spares."""

    def __init__(self, fallbacks: Configs, spares: Configs = lambda problem, gpu: ()) -> None:
        self._fallbacks, self._spares = fallbacks, spares

    def rank(self, query: Query) -> Iterator[Proposal]:
        case = query.case
        for configs in (self._fallbacks, self._spares):
            for candidate in configs(case.problem, case.gpu):
                reason = next(iter(query.passed_over), f"no table covers this problem on {query.gpu.name}")
                yield Proposal(candidate, "default", reason)

    def configs(self, problem: Problem, gpu: GpuModel) -> Iterable[Candidate]:
        return self._fallbacks(problem, gpu)


class Fallbacks:
    """`Fallbacks` works out from a manifest which configs serve the sizes that were not tuned."""

    def __init__(self, manifest: Manifest, rejections: Rejections, batch_invariant: bool) -> None:
        self._manifest, self._rejections, self._batch_invariant = manifest, rejections, batch_invariant

    def needed(self, problem: Problem, gpu: GpuModel) -> Iterator[Candidate]:
        """Yield few configs, the defaults first, of which one is legal at any size where any config is.

        `tune` verifies these. A rejected one gives way to the variant's measured configs, or to other variants.
        """
        manifest, rejections = self._manifest, self._rejections
        usual = self._covering(problem, gpu, self._all(problem, gpu))
        if not rejections:
            return usual
        measured = rejections.measured(problem, gpu.target)
        others = chain(usual, defaults(manifest, gpu.target), measured, self._unsuspected(problem, gpu))
        return self._covering(problem, gpu, (c for c in others if not rejections.against(c, problem, gpu.target)))

    def spares(self, problem: Problem, gpu: GpuModel) -> Iterable[Candidate]:
        """Return the configs that may step in when a fallback does not compile, or its grid is too large.

        They are not verified, so there are none under batch invariance.
        """
        return () if self._batch_invariant else self._unsuspected(problem, gpu)

    def _all(self, problem: Problem, gpu: GpuModel) -> Iterator[Candidate]:
        return chain(defaults(self._manifest, gpu.target), legal_for_some_size(self._manifest, problem, gpu))

    def _unsuspected(self, problem: Problem, gpu: GpuModel) -> Iterator[Candidate]:
        """Return the configs of the variants that have never failed."""
        variants = [each for each in self._manifest.variants_for(gpu.target) if not self._rejections.has_any(each)]
        usual = (Candidate(variant, variant.default) for variant in variants)
        return chain(usual, legal_for_some_size(self._manifest, problem, gpu, variants))

    def _covering(self, problem: Problem, gpu: GpuModel, configs: Iterable[Candidate]) -> Iterator[Candidate]:
        """Yield each config that is legal for some call that no earlier one is legal for.

        That is judged by the `require` rules that still depend on the call, such as `k % 64 == 0`.
        """
        covered: list[frozenset[object]] = []
        for candidate in configs:
            if self._batch_invariant and candidate.order is None:
                continue
            asks = open_requirements(self._manifest, candidate, problem, gpu)
            if asks is not None and not any(earlier <= asks for earlier in covered):
                yield candidate
                covered.append(asks)
                if not asks:
                    return
