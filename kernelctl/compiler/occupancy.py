"""This module works out, with no GPU, whether a cubin can be launched and how many of its blocks fit on an SM."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kernelctl.compiler.cubin import Cubin, Resources
from kernelctl.compiler.type_sizes import type_sizes
from kernelctl.spec.abi import size_align
from kernelctl.spec.expr.tree import cdiv, round_up
from kernelctl.spec.plan import MAX_THREADS, CubinFacts, IllegalConfig, Plan, PlannedLaunch, make_plan, not_resident
from kernelctl.spec.target import GpuModel, Target, all_targets

WARP = 32
SCHEDULERS = 4  # each has its own quarter of the registers
GUESSED_REGISTERS = 64  # the most that a full block of 1,024 threads can have


class Allocation(NamedTuple):
    """An `Allocation` says how a vendor's SMs hand out registers and shared memory."""

    warp: int
    registers: int
    register_granule: int  # per warp
    shared_granule: int


_ALLOCATION = {"nvidia": Allocation(WARP, 65536, 256, 128), "amd": Allocation(64, 131072, 512, 512)}
_TURING = Allocation(WARP, 65536, 256, 256)


def allocation(target: Target) -> Allocation:
    """Return how a target's SMs hand out registers and shared memory."""
    return _TURING if target.name == "sm75" else _ALLOCATION[target.vendor]


def reserved_shared(target: Target) -> int:
    """Return the bytes of shared memory that the driver keeps for each block."""
    return target.shared_per_sm - target.card.max_shared


def blocks_per_sm(target: Target, threads: int, registers: int, shared: int, barriers: int = 1) -> int:
    """Return how many blocks of this size fit on one SM. `registers` is per thread, and `shared` is in bytes."""
    rules, reserved = allocation(target), reserved_shared(target)
    warps = cdiv(threads, rules.warp)
    per_warp = round_up(max(registers, 1) * rules.warp, rules.register_granule)
    limits = [
        target.blocks_per_sm,
        target.threads_per_sm // rules.warp // warps,
        rules.registers // SCHEDULERS // per_warp * SCHEDULERS // warps,
        target.shared_per_sm // round_up(max(shared + reserved, 1), rules.shared_granule),
    ]
    if target.barriers_per_sm and barriers:
        limits.append(target.barriers_per_sm // barriers)
    return min(limits)


def guessed_occupancy(step: PlannedLaunch) -> int:
    """Return about how many blocks of a launch fit on one SM, before its registers are known."""
    return max(blocks_per_sm(all_targets()[step.unit.target], step.threads, GUESSED_REGISTERS, step.shared), 1)


def occupancy(step: PlannedLaunch, resources: Resources) -> int:
    """Return how many blocks of a launch fit on one SM."""
    return _blocks_of(step.unit.target, resources, step.threads, step.shared)


def _blocks_of(target: str, resources: Resources, threads: int, dynamic_shared: int) -> int:
    shared = dynamic_shared + resources.static_shared
    return blocks_per_sm(all_targets()[target], threads, resources.registers, shared, resources.barriers)


def most_threads(target: Target, resources: Resources) -> int:
    """Return the size of the largest block that the kernel's registers and launch bounds allow."""
    fitting = [n for n in range(WARP, MAX_THREADS + 1, WARP) if blocks_per_sm(target, n, resources.registers, 0)]
    return min(fitting[-1], resources.max_threads or MAX_THREADS)


def final_plan(plan: Plan, cubins: Sequence[Cubin], gpu: GpuModel) -> Plan | str:
    """Return the plan to launch, now that its cubins are known, or the reason why they cannot be launched."""
    if plan.draft_of:
        facts = {}
        for step, cubin in zip(plan.steps, cubins, strict=True):
            if len(sizes := type_sizes(cubin)) != len(step.unit.sized_types):
                return "the compiler left the sizes of the types in `shared` out of the cubin"
            facts[step.unit] = CubinFacts(sizes, partial(_blocks_of, step.unit.target, cubin.resources))
        try:
            plan = make_plan(*plan.draft_of, facts)
        except IllegalConfig as illegal:
            return str(illegal)
    return _launch_obstacle(plan, cubins, gpu) or plan


def _launch_obstacle(plan: Plan, cubins: Sequence[Cubin], gpu: GpuModel) -> str | None:
    """Return why a final plan cannot be launched, or None if it can."""
    for step, cubin in zip(plan.steps, cubins, strict=True):
        used = cubin.resources
        sizes = tuple(size_align(arg).size for arg in step.args)
        if sizes != used.param_sizes:
            return f"{step.unit.entry} takes arguments of {list(used.param_sizes)} bytes, but args gives {list(sizes)}"
        if step.shared + used.static_shared > gpu.max_shared:
            return f"{step.shared + used.static_shared} bytes of shared memory are over the limit of {gpu.max_shared}"
        if 0 < used.max_threads < step.threads:
            return f"{step.threads} threads are more than the kernel's __launch_bounds__({used.max_threads})"
        if used.cluster and used.cluster != step.cluster:
            return f"the kernel has __cluster_dims__{used.cluster}, but cluster gives {step.cluster}"
        if not occupancy(step, used):
            return f"{used.registers} registers x {step.threads} threads do not fit an SM's registers"
        if step.cooperative and (reason := not_resident(step.grid, gpu.sms * occupancy(step, used))):
            return reason
    return None
