"""Ranking compiled configs without running them."""

import math

from kernelctl.compiler.occupancy import WARP, blocks_per_sm, occupancy
from kernelctl.errors import InputError
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.spec.expr.tree import Undefined, cdiv
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.spec.target import all_targets

GUESSED_REGISTERS = 64  # the most that a full block of 1,024 threads can have


def rank(case: Case, candidate: Candidate, build: CompiledConfig) -> tuple[bool, bool, float]:
    """Lower is better. Spills count against a config first, and the manifest's cost model goes before the basic one."""
    spills = any(cubin.resources.spill_bytes for cubin in build.cubins)
    modelled = modelled_us(case, candidate, build)
    return spills, modelled is None, _idleness(case, build) if modelled is None else modelled


def score(case: Case, candidate: Candidate, build: CompiledConfig) -> float:
    """The rank as one positive number."""
    spills, is_unmodelled, value = rank(case, candidate, build)
    return max(value, 1e-9) * 1e12 ** (2 * spills + is_unmodelled)


def modelled_us(case: Case, candidate: Candidate, build: CompiledConfig) -> float | None:
    return _cost(case, candidate, build.plan, occupancy(build.plan.steps[0], build.cubins[0].resources))


def guessed_us(case: Case, candidate: Candidate, plan: Plan) -> float | None:
    """The cost model before compiling, when the registers are not known."""
    if candidate.variant.cost is None:
        return None
    step = plan.steps[0]
    resident = blocks_per_sm(all_targets()[case.gpu.target], step.threads, GUESSED_REGISTERS, step.shared)
    return _cost(case, candidate, plan, max(resident, 1))


def _cost(case: Case, candidate: Candidate, plan: Plan, resident: int) -> float | None:
    if candidate.variant.cost is None:
        return None
    facts = {"occupancy": resident, "blocks": math.prod(plan.steps[0].grid), **rates(case)}
    try:
        return float(candidate.variant.cost({**case.scope, **candidate.config, **facts}))
    except Undefined as error:
        raise InputError(f"{case}: {candidate}: cost: {error}") from None


def rates(case: Case) -> dict[str, float]:
    """What `cost` knows of the GPU's speed."""
    target = all_targets()[case.gpu.target]
    bits = 8 * min(layout.dtype.size for layout in case.layouts.values())
    tensor_rate = float(target.flops_per_clock[f"bits{bits}"] * target.clock_mhz)
    return {"bandwidth": target.bandwidth_gbs * 1e3, "tensor_rate": tensor_rate}


def _idleness(case: Case, build: CompiledConfig) -> float:
    """The warp slots of all the waves for each warp that runs: 1 when every SM is full from start to end."""
    slots = case.gpu.sms * all_targets()[case.gpu.target].threads_per_sm // WARP
    total = 0.0
    for step, cubin in zip(build.plan.steps, build.cubins, strict=True):
        blocks = math.prod(step.grid)
        waves = cdiv(blocks, occupancy(step, cubin.resources) * case.gpu.sms)
        total += waves * slots / (blocks * cdiv(step.threads, WARP))
    return total
