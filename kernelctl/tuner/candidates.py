"""This module lists the configs that compete for a case, and says what compiling each reveals."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.occupancy import final_plan, occupancy
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError, unknown
from kernelctl.measure.results import Fault
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.spec.manifest.model import Candidate, Variant
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space, combinations, count_combinations, defaults, plan_or_reason

MAX_LISTED = 1_000_000  # combinations of one variant that are judged one by one
MAX_EXPLAINED = 100_000  # combinations of one variant whose reasons are counted when none is left


@dataclass(frozen=True)
class SpaceFilter:
    """A `SpaceFilter` is the part of a space that --fast and --variant leave."""

    fast: bool = False
    variants: tuple[str, ...] = ()

    @property
    def is_whole(self) -> bool:
        return not self.fast and not self.variants

    def variants_of(self, case: Case) -> list[Variant]:
        known = case.manifest.variants
        for name in self.variants:
            if name not in known:
                raise InputError(unknown("variant", name, known))
        return [variant for name, variant in known.items() if name in (self.variants or known)]

    def space(self, case: Case) -> Space:
        """Return the configs that arithmetic does not rule out, or raise InputError if there are none."""
        variants = self.variants_of(case)
        space = Space(case, self.fast, variants)
        if not any(space.draw(MAX_EXPLAINED)):
            raise InputError(f"{case}: no config is left for {case.gpu.target}: {_why_empty(case, variants)}")
        return space

    def plans(self, case: Case) -> dict[Candidate, Plan]:
        return dict(self.space(case).draw())


def default_in(case: Case, plans: dict[Candidate, Plan]) -> Candidate | None:
    """Return the config that runs when there is no table: the first variant's default that is legal."""
    return next((candidate for candidate in defaults(case.manifest, case.gpu.target) if candidate in plans), None)


def compiled(pool: CompilerPool, case: Case, plan: Plan) -> CompiledConfig | Fault:
    """Return the plan with its cubins, waiting for them if need be, or the fault that keeps it from launching."""
    cubins = pool.cubins(plan)
    if isinstance(cubins, CompileFailure):
        return Fault("compile_error", cubins.reason)
    final = final_plan(plan, cubins, case.gpu)
    return Fault("resources", final) if isinstance(final, str) else CompiledConfig(final, cubins)


def describe_candidates(case: Case, space_filter: SpaceFilter, pool: CompilerPool | None) -> Iterator[dict[str, Any]]:
    """Yield a row for every combination. With a pool, those that arithmetic lets through are compiled."""
    variants = space_filter.variants_of(case)
    for variant in variants:
        if (count := count_combinations(variant, space_filter.fast)) > MAX_LISTED:
            raise InputError(
                f"the variant {variant.name} has {count:,} combinations, more than the {MAX_LISTED:,} that can be "
                "listed; --fast lists a part, and `tune --budget` searches them all"
            )
    verdicts = [
        (c, plan_or_reason(case, c, space_filter.fast))
        for variant in variants
        for c in combinations(variant, space_filter.fast)
    ]
    for _, verdict in verdicts:
        if pool and isinstance(verdict, Plan):
            pool.start(verdict)
    for candidate, verdict in verdicts:
        reason = verdict if isinstance(verdict, str) else None
        usage = {}
        if pool and isinstance(verdict, Plan):
            cubins = pool.cubins(verdict)
            if isinstance(cubins, CompileFailure):
                reason, usage = cubins.reason, {"log": cubins.log}
            else:
                final = final_plan(verdict, cubins, case.gpu)
                reason, plan = (final, verdict) if isinstance(final, str) else (None, final)
                usage = resource_usage(CompiledConfig(plan, cubins))
        yield {**candidate.to_json(), "status": "rejected" if reason else "ok", "reason": reason, **usage}


def resource_usage(build: CompiledConfig) -> dict[str, Any]:
    """Return a config's registers, shared memory, spills and occupancy. Of several launches, each is the worst."""
    pairs = [(step, cubin.resources) for step, cubin in zip(build.plan.steps, build.cubins, strict=True)]
    return {
        "registers": max(used.registers for _, used in pairs),
        "shared_bytes": max(step.shared + used.static_shared for step, used in pairs),
        "spill_bytes": max(used.spill_bytes for _, used in pairs),
        "occupancy": min(occupancy(step, used) for step, used in pairs),
        "notes": [note for _, used in pairs for note in used.notes],
    }


def _why_empty(case: Case, variants: list[Variant]) -> str:
    reasons = Counter(
        plan_or_reason(case, c) for variant in variants for c in combinations(variant, limit=MAX_EXPLAINED)
    )
    listed = [f"{count} x {reason}" for reason, count in reasons.most_common(3) if isinstance(reason, str)]
    return "; ".join(listed) or "the fast subset is empty"
