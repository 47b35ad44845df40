"""This module enumerates configs: all of a variant's, those that suit a case, and those that suit some size."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from kernelctl.spec.expr.tree import TARGET, Node, Value
from kernelctl.spec.expr.vector_eval import passing_combinations, values_at
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, Rule, Variant
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.spec.problem import Case, broken_rule
from kernelctl.spec.target import GpuModel

Axes = Mapping[str, Sequence[Value]]  # the values that each param may take


def defaults(manifest: Manifest, target: str) -> list[Candidate]:
    return [Candidate(variant, variant.default) for variant in manifest.variants_for(target)]


def is_fast(candidate: Candidate) -> bool:
    """Return whether --fast keeps the config. Of a variant that declares no fast subset, it keeps the default."""
    fast = candidate.variant.fast
    if fast is None:
        return candidate.config == candidate.variant.default
    return all(candidate.config[name] in values for name, values in fast.items())


def fast_substitute(candidate: Candidate, fast: bool) -> Candidate:
    """Return the config with, under --fast, each value that the subset forbids replaced by the first it allows."""
    allowed = {name: values for name, values in (candidate.variant.fast or {}).items() if fast and values}
    replaced = {name: values[0] for name, values in allowed.items() if candidate.config[name] not in values}
    return Candidate(candidate.variant, {**candidate.config, **replaced}) if replaced else candidate


def axes_of(variant: Variant, fast: bool = False) -> Axes:
    kept: Axes = {}
    if fast:
        kept = {name: [value] for name, value in variant.default.items()} if variant.fast is None else variant.fast
    return {name: [v for v in p.values if name not in kept or v in kept[name]] for name, p in variant.params.items()}


def count_combinations(variant: Variant, fast: bool = False) -> int:
    return math.prod(map(len, axes_of(variant, fast).values()))


def combinations(variant: Variant, fast: bool = False, limit: int | None = None) -> Iterator[Candidate]:
    """Yield a variant's configs in order. If there are more than `limit`, yield a sample of that many."""
    count = count_combinations(variant, fast)
    return _candidates(variant, axes_of(variant, fast), _sample_indices(count, limit or count))


def plan_or_reason(case: Case, candidate: Candidate, fast: bool = False) -> Plan | str:
    """Return the plan of a config that is worth measuring, or the reason why it is not.

    A default is worth it wherever it is legal. Under --fast, so is the config that stands in for the default.
    """
    variant, scope = candidate.variant, {**case.scope, **candidate.config}
    if case.gpu.target in variant.targets:
        if reason := broken_rule(variant.require, scope):
            return reason
        if candidate != fast_substitute(Candidate(variant, variant.default), fast) and (
            reason := broken_rule(variant.consider, scope)
        ):
            return f"not worth measuring: {reason}"
    try:
        return make_plan(case, candidate)
    except IllegalConfig as illegal:
        return str(illegal)


class Space:
    """A `Space` is the configs that are worth measuring at one case. It holds them as numbers until they are drawn."""

    def __init__(self, case: Case, fast: bool = False, variants: Iterable[Variant] | None = None) -> None:
        self._case, self._fast = case, fast
        self._axes = {
            variant: axes_of(variant, fast)
            for variant in (case.manifest.variants.values() if variants is None else variants)
            if case.gpu.target in variant.targets
        }
        self._places = {
            variant: passing_combinations(
                axes, [rule.condition.node for rule in (*variant.consider, *variant.require)], case.scope
            )
            for variant, axes in self._axes.items()
        }
        # The launch's own limits have still to be applied to these, and the defaults come on top.
        self.size = sum(map(len, self._places.values()))

    def draw(self, limit: int | None = None) -> Iterator[tuple[Candidate, Plan]]:
        """Yield the configs with their plans, or a sample of about `limit` of them."""
        return self.among(self.configs(limit))

    def configs(self, limit: int | None = None) -> Iterator[Candidate]:
        """Yield each variant's default, and then its other configs. Past `limit`, large variants are sampled."""
        shares, left = {}, min(self.size, limit or self.size)
        for rank, variant in enumerate(sorted(self._places, key=lambda variant: len(self._places[variant]))):
            shares[variant] = min(len(self._places[variant]), left // (len(self._places) - rank))
            left -= shares[variant]
        for variant, places in self._places.items():
            default = fast_substitute(Candidate(variant, variant.default), self._fast)
            others = _candidates(variant, self._axes[variant], _sample(places, shares[variant]))
            yield from itertools.chain([default], filter(default.__ne__, others))

    def among(self, candidates: Iterable[Candidate]) -> Iterator[tuple[Candidate, Plan]]:
        """Yield those of the candidates that belong to the space, with their plans."""
        for candidate in candidates:
            variant = candidate.variant
            if variant not in self._axes or (self._fast and not is_fast(candidate)):
                continue
            worthy = not broken_rule(variant.consider, {**self._case.scope, **candidate.config})
            if worthy or candidate == fast_substitute(Candidate(variant, variant.default), self._fast):
                with suppress(IllegalConfig):
                    yield candidate, make_plan(self._case, candidate)


def candidate_plans(case: Case, fast: bool = False) -> dict[Candidate, Plan]:
    return dict(Space(case, fast).draw())


def neighbours(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the configs that differ from this one in one param."""
    for name, param in candidate.variant.params.items():
        for value in param.values:
            if value != candidate.config[name]:
                yield Candidate(candidate.variant, {**candidate.config, name: value})


def legal_for_some_size(
    manifest: Manifest, problem: Problem, gpu: GpuModel, variants: Sequence[Variant] | None = None
) -> Iterator[Candidate]:
    """Yield each variant's configs that no rule forbids outright, those most like the default first."""
    facts = {**manifest.choices_of(problem), **gpu.scope()}
    for variant in manifest.variants_for(gpu.target) if variants is None else variants:
        axes = axes_of(variant)
        rules = tuple(rule for rule in variant.require if rule.condition.node.variables <= {*facts, *axes})
        places = passing_combinations(axes, [rule.condition.node for rule in rules], facts)
        changes: NDArray[np.int8] = np.zeros(len(places), np.int8)
        differs = {name: [value != variant.default[name] for value in values] for name, values in axes.items()}
        for name in axes:
            changes += values_at(differs, name, places)
        for count in range(len(axes) + 1):
            alike = _candidates(variant, axes, places[changes == count])
            yield from (candidate for candidate in alike if not broken_rule(rules, {**facts, **candidate.config}))


def open_requirements(
    manifest: Manifest, candidate: Candidate, problem: Problem, gpu: GpuModel
) -> frozenset[Node] | None:
    """Return the `require` conditions that still depend on the call, or None if one can never hold."""
    known = {**manifest.choices_of(problem), **candidate.config, "max_shared": gpu.max_shared, TARGET: gpu.target}
    return undecided(candidate.variant.require, known)


def undecided(rules: Sequence[Rule], known: Mapping[str, object]) -> frozenset[Node] | None:
    """Return what the known values leave of the rules, or None if they break one."""
    left = [rule.condition.node.given(known) for rule in rules]
    if any(node.op == "const" and not node.value for node in left):
        return None
    return frozenset(node for node in left if node.op != "const")


def _sample(places: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    """Return a sample of the places, in order, which is the same every time."""
    return places if count >= len(places) else places[_sample_indices(len(places), count)]


def _sample_indices(size: int, count: int) -> NDArray[np.intp]:
    """Return `count` of the indices below `size`, or all if there are no more, in order."""
    if count >= size:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).choice(size, count, replace=False, shuffle=False))


def _candidates(variant: Variant, axes: Axes, places: NDArray[np.intp]) -> Iterator[Candidate]:
    """Yield the configs at these places in the product of the axes."""
    sizes = [len(values) for values in axes.values()]
    digits = [(name, values, math.prod(sizes[axis + 1 :])) for axis, (name, values) in enumerate(axes.items())]
    for place in map(int, places):
        yield Candidate(variant, {name: values[place // stride % len(values)] for name, values, stride in digits})
