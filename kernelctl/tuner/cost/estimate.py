"""This module estimates how fast configs are without running them."""

import math

from kernelctl.compiler.occupancy import WARP, guessed_occupancy, occupancy
from kernelctl.errors import InputError
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.spec.expr.tree import Undefined, cdiv
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.spec.target import all_targets


def rank(case: Case, candidate: Candidate, compiled: CompiledConfig) -> tuple[bool, bool, float]:
    """Return a key that sorts the best config first.

    Configs that spill come last. Among the rest, those whose variant has a `cost` come first, in its order, and the
    others follow by how well they fill the GPU.
    """
    spills = any(cubin.resources.spill_bytes for cubin in compiled.cubins)
    modelled = modelled_us(case, candidate, compiled)
    return spills, modelled is None, _slots_per_warp(case, compiled) if modelled is None else modelled


def score(case: Case, candidate: Candidate, compiled: CompiledConfig) -> float:
    """Return one positive number that sorts configs as `rank` does."""
    spills, is_unmodelled, value = rank(case, candidate, compiled)
    return max(value, 1e-9) * 1e12 ** (2 * spills + is_unmodelled)


def modelled_us(case: Case, candidate: Candidate, compiled: CompiledConfig) -> float | None:
    """Return the variant's `cost` for a compiled config, in microseconds, or None if it has no `cost`."""
    return _evaluate_cost(
        case, candidate, compiled.plan, occupancy(compiled.plan.steps[0], compiled.cubins[0].resources)
    )


def guessed_us(case: Case, candidate: Candidate, plan: Plan) -> float | None:
    """Return the variant's `cost` before compiling, with a guess for the registers, or None if it has no `cost`."""
    if candidate.variant.cost is None:
        return None
    return _evaluate_cost(case, candidate, plan, guessed_occupancy(plan.steps[0]))


def _evaluate_cost(case: Case, candidate: Candidate, plan: Plan, resident: int) -> float | None:
    if candidate.variant.cost is None:
        return None
    facts = {"occupancy": resident, "blocks": math.prod(plan.steps[0].grid), **case.rates()}
    try:
        return float(candidate.variant.cost({**case.scope, **candidate.config, **facts}))
    except Undefined as error:
        raise InputError(f"{case}: {candidate}: cost: {error}") from None


def _slots_per_warp(case: Case, compiled: CompiledConfig) -> float:
    """Return the warp slots of all the waves for each warp that runs. It is 1 if every SM is always full."""
    slots = case.gpu.sms * all_targets()[case.gpu.target].threads_per_sm // WARP
    total = 0.0
    for step, cubin in zip(compiled.plan.steps, compiled.cubins, strict=True):
        blocks = math.prod(step.grid)
        waves = cdiv(blocks, occupancy(step, cubin.resources) * case.gpu.sms)
        total += waves * slots / (blocks * cdiv(step.threads, WARP))
    return total
