"""Whether an entry still builds to the cubins and the launch that were measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.occupancy import launch_obstacle
from kernelctl.compiler.pool import CompilerPool
from kernelctl.compiler.request import compiler_for
from kernelctl.errors import InputError
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.plan import CompileUnit, IllegalConfig, Plan, make_plan, units_of
from kernelctl.spec.tables.table import Entry
from kernelctl.spec.target import GpuModel

Builder = Callable[[CompileUnit], Cubin | CompileFailure]


@dataclass(frozen=True)
class EntryCheck:
    entry: Entry
    stale: str | None = None  # how it differs from what was measured
    illegal: str | None = None  # why the manifest does not allow it for its own problem
    broken: str | None = None  # why it does not compile, or cannot be launched once compiled

    @property
    def fault(self) -> str | None:
        return self.stale or self.illegal or self.broken


def check_entries(manifest: Manifest, entries: Sequence[Entry], pool: CompilerPool) -> list[EntryCheck]:
    for entry in entries:
        for unit in units_of(manifest, entry.candidate, entry.problem, entry.gpu.target):
            pool.submit(unit)
    return [check_entry(manifest, entry, pool.build, compiler_for(entry.gpu.target)) for entry in entries]


def check_entry(manifest: Manifest, entry: Entry, build: Builder, compiler: str) -> EntryCheck:
    try:
        if entry.outdated:
            raise IllegalConfig(entry.outdated)
        case = entry.case(manifest)
        case.check_contract()
        plan = make_plan(case, entry.candidate)
    except (IllegalConfig, InputError) as reason:
        return EntryCheck(entry, illegal=str(reason))
    cubins = launchable(plan, build, case.gpu)
    if isinstance(cubins, str):
        return EntryCheck(entry, broken=cubins)
    if not entry.cubins or not entry.launch:
        return EntryCheck(entry, "it records no cubin or launch")
    if tuple(cubin.hash for cubin in cubins) != entry.cubins:
        other_compiler = f"it was built with {entry.compiler}, and this is {compiler}"
        return EntryCheck(entry, "its cubin changed" if entry.compiler == compiler else other_compiler)
    return EntryCheck(entry, "its launch changed" if plan.hash != entry.launch else None)


def launchable(plan: Plan, build: Builder, gpu: GpuModel) -> list[Cubin] | str:
    """The plan's cubins, or why they do not build or do not fit."""
    cubins = []
    for step in plan.steps:
        if isinstance(result := build(step.unit), CompileFailure):
            return result.reason
        cubins.append(result)
    return launch_obstacle(plan, cubins, gpu) or cubins
