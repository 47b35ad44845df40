"""Whether an entry still builds to the cubins and the launch that were measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelctl.compiler.cache import Failure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.job import compiler_for
from kernelctl.compiler.occupancy import misfit
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError
from kernelctl.spec.manifest import Manifest
from kernelctl.spec.plan import Illegal, Plan, Unit, make_plan, units_of
from kernelctl.spec.table import Entry
from kernelctl.spec.target import Gpu

Builder = Callable[[Unit], Cubin | Failure]


@dataclass(frozen=True)
class Verdict:
    entry: Entry
    stale: str | None = None  # how it differs from what was measured
    illegal: str | None = None  # why the manifest does not allow it for its own problem
    broken: str | None = None  # why it does not compile, or cannot be launched once compiled

    @property
    def fault(self) -> str | None:
        return self.stale or self.illegal or self.broken


def audit(manifest: Manifest, entries: Sequence[Entry], pool: CompilerPool) -> list[Verdict]:
    for entry in entries:
        for unit in units_of(manifest, entry.candidate, entry.problem, entry.gpu.target):
            pool.submit(unit)
    return [examine(manifest, entry, pool.build, compiler_for(entry.gpu.target)) for entry in entries]


def examine(manifest: Manifest, entry: Entry, build: Builder, compiler: str) -> Verdict:
    try:
        if entry.outdated:
            raise Illegal(entry.outdated)
        case = entry.case(manifest)
        case.check_contract()
        plan = make_plan(case, entry.candidate)
    except (Illegal, InputError) as reason:
        return Verdict(entry, illegal=str(reason))
    cubins = launchable(plan, build, case.gpu)
    if isinstance(cubins, str):
        return Verdict(entry, broken=cubins)
    if not entry.cubins or not entry.launch:
        return Verdict(entry, "it records no cubin or launch")
    if tuple(cubin.hash for cubin in cubins) != entry.cubins:
        other_compiler = f"it was built with {entry.compiler}, and this is {compiler}"
        return Verdict(entry, "its cubin changed" if entry.compiler == compiler else other_compiler)
    return Verdict(entry, "its launch changed" if plan.hash != entry.launch else None)


def launchable(plan: Plan, build: Builder, gpu: Gpu) -> list[Cubin] | str:
    """The plan's cubins, or why they do not build or do not fit."""
    cubins = []
    for step in plan.steps:
        if isinstance(result := build(step.unit), Failure):
            return result.reason
        cubins.append(result)
    return misfit(plan, cubins, gpu) or cubins
