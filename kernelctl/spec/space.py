"""A variant's configs: all of them, those that arithmetic does not rule out, and those that cover every size."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from kernelctl.spec.expr import TARGET, Node, Scope, Value
from kernelctl.spec.manifest import Candidate, Manifest, Problem, Rule, Variant
from kernelctl.spec.plan import Illegal, Plan, make_plan
from kernelctl.spec.problem import Case, broken_rule
from kernelctl.spec.target import Gpu

Facts = tuple[tuple[str, object], ...]  # what is known without the sizes: compile-time choices and the device


def defaults(manifest: Manifest, target: str) -> list[Candidate]:
    return [Candidate(variant, variant.default) for variant in manifest.variants_for(target)]


def is_fast(candidate: Candidate) -> bool:
    """In the subset that --fast keeps. A variant that declares none has just its default there."""
    fast = candidate.variant.fast
    if fast is None:
        return candidate.config == candidate.variant.default
    return all(candidate.config[name] in values for name, values in fast.items())


def stand_in(candidate: Candidate, fast: bool) -> Candidate:
    """Under --fast, the config with each value that the fast subset forbids replaced by the first that it allows."""
    allowed = {name: values for name, values in (candidate.variant.fast or {}).items() if fast and values}
    replaced = {name: values[0] for name, values in allowed.items() if candidate.config[name] not in values}
    return Candidate(candidate.variant, {**candidate.config, **replaced}) if replaced else candidate


def combinations(variant: Variant) -> Iterator[Candidate]:
    for values in itertools.product(*(param.values for param in variant.params.values())):
        yield Candidate(variant, dict(zip(variant.params, values, strict=True)))


def judge(case: Case, candidate: Candidate, fast: bool = False) -> Plan | str:
    """The plan of a config that is worth measuring, or the reason why it is not.

    A default is worth it wherever it is legal. Under --fast, so is the config that stands in for the default.
    """
    variant, scope = candidate.variant, {**case.scope, **candidate.config}
    if case.gpu.target in variant.targets:
        if reason := broken_rule(variant.require, scope):
            return reason
        if candidate != stand_in(Candidate(variant, variant.default), fast) and (
            reason := broken_rule(variant.consider, scope)
        ):
            return f"not worth measuring: {reason}"
    try:
        return make_plan(case, candidate)
    except Illegal as illegal:
        return str(illegal)


def contenders(case: Case, fast: bool = False) -> dict[Candidate, Plan]:
    """What `judge` accepts. Rules that do not read the sizes are applied once, not once per problem."""
    facts = _facts(case.manifest, case.problem, case.gpu)
    found = {}
    for variant in case.manifest.variants_for(case.gpu.target):
        survivors, rules_left = _survivors(variant, facts, True)
        worthy = [candidate for candidate, scope in survivors if not broken_rule(rules_left, scope | case.scope)]
        for candidate in dict.fromkeys([stand_in(Candidate(variant, variant.default), fast), *worthy]):
            if not fast or is_fast(candidate):
                with suppress(Illegal):
                    found[candidate] = make_plan(case, candidate)
    return found


def legal_for_some_size(manifest: Manifest, problem: Problem, gpu: Gpu) -> Iterator[Candidate]:
    """Each variant's configs that no rule forbids outright, those most like the default first."""
    for variant in manifest.variants_for(gpu.target):
        survivors = [candidate for candidate, _ in _survivors(variant, _facts(manifest, problem, gpu), False)[0]]
        yield from sorted(survivors, key=lambda c: sum(c.config[k] != v for k, v in c.variant.default.items()))


def demands(manifest: Manifest, candidate: Candidate, problem: Problem, gpu: Gpu) -> frozenset[Node] | None:
    """The `require` conditions that still depend on the call, or None if one can never hold."""
    known = {**manifest.choices_of(problem), **candidate.config, "max_shared": gpu.max_shared, TARGET: gpu.target}
    return undecided(candidate.variant.require, known)


def undecided(rules: Sequence[Rule], known: Mapping[str, object]) -> frozenset[Node] | None:
    left = [rule.condition.node.given(known) for rule in rules]
    if any(node.op == "const" and not node.value for node in left):
        return None
    return frozenset(node for node in left if node.op != "const")


def _facts(manifest: Manifest, problem: Problem, gpu: Gpu) -> Facts:
    return (*manifest.choices_of(problem).items(), *gpu.scope().items())


@lru_cache(maxsize=64)
def _survivors(
    variant: Variant, facts: Facts, considered: bool
) -> tuple[list[tuple[Candidate, Scope]], tuple[Rule, ...]]:
    """Depth-first over the params, with each rule applied as soon as all that it reads is known.

    Returns the survivors, each with the `let`s worked out so far, and the rules that could not be applied.
    """
    pending = [*(variant.consider if considered else ()), *variant.require]
    known = {name for name, _ in facts}
    levels: list[tuple[str, Sequence[Value], tuple[Rule, ...]]] = []
    for name, param in variant.params.items():
        known.add(name)
        levels.append((name, param.values, tuple(r for r in pending if r.condition.node.variables <= known)))
        pending = [rule for rule in pending if not rule.condition.node.variables <= known]

    def descend(depth: int, outer: Scope) -> Iterator[tuple[Candidate, Scope]]:
        if depth == len(levels):
            yield Candidate(variant, {name: outer[name] for name in variant.params}), outer
            return
        name, values, rules = levels[depth]
        for value in values:
            scope = {**outer, name: value}
            if not broken_rule(rules, scope):
                yield from descend(depth + 1, scope)

    return list(descend(0, dict(facts))), tuple(pending)
