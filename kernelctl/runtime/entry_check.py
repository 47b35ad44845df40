"""This module checks that an entry still builds to the cubins and the launch that were measured."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin, read_resources, section
from kernelctl.compiler.occupancy import final_plan
from kernelctl.compiler.pool import CompilerPool
from kernelctl.compiler.request import compiler_for
from kernelctl.errors import InputError
from kernelctl.runtime.select.rejections import Rejections
from kernelctl.spec.entry import METHOD, Entry
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.manifest.model import Manifest, Variant
from kernelctl.spec.plan import CompileUnit, IllegalConfig, Plan, make_plan, units_of
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import GpuModel

Builder = Callable[[CompileUnit], Cubin | CompileFailure]
CompilerName = Callable[[str, Variant], str]  # the name and version of what builds a variant for a target


@dataclass(frozen=True)
class EntryCheck:
    """An `EntryCheck` says what, if anything, is wrong with an entry."""

    entry: Entry
    stale: str | None = None  # how it differs from what was measured
    illegal: str | None = None  # why the manifest does not allow it for its own problem
    broken: str | None = None  # why it does not compile, or cannot be launched once compiled

    @property
    def fault(self) -> str | None:
        return self.stale or self.illegal or self.broken


def check_model(model: FittedModel, pool: CompilerPool) -> str | None:
    """Return why a fitted selector is stale, or None if it and all its configs are as they were measured."""
    checks = check_entries(model.manifest, [Table(model.manifest.name, model.gpu, tuple(model.entries), "")], pool)
    return model.unusable or next((f"{each.entry.candidate}: {each.fault}" for each in checks if each.fault), None)


def check_entries(manifest: Manifest, tables: Sequence[Table], pool: CompilerPool) -> list[EntryCheck]:
    """Return a check of each entry of the tables, in order. One that a rejection refutes is stale."""
    entries, rejections = [entry for table in tables for entry in table.entries], Rejections(manifest, tables)
    for entry in entries:
        for unit in units_of(manifest, entry.candidate, entry.problem, entry.gpu.target):
            pool.submit(unit)
    checks = []
    for entry in entries:
        check = check_entry(manifest, entry, pool.build, compiler_for)
        rejection = None if check.fault else rejections.refuting(entry)
        checks.append(EntryCheck(entry, str(rejection)) if rejection else check)
    return checks


def check_entry(manifest: Manifest, entry: Entry, build: Builder, compiler: CompilerName) -> EntryCheck:
    """Build an entry's config for its own problem, and compare the result with what the entry records."""
    try:
        if entry.outdated:
            raise IllegalConfig(entry.outdated)
        case = entry.case(manifest)
        case.check_contract()
        plan = make_plan(case, entry.candidate)
    except (IllegalConfig, InputError) as reason:
        return EntryCheck(entry, illegal=str(reason))
    built = launchable(plan, build, case.gpu)
    if isinstance(built, str):
        return EntryCheck(entry, broken=built)
    plan, cubins = built
    return EntryCheck(entry, _difference(entry, plan, cubins, compiler(entry.gpu.target, entry.candidate.variant)))


def launchable(plan: Plan, build: Builder, gpu: GpuModel) -> tuple[Plan, list[Cubin]] | str:
    """Return the final plan and its cubins, or the reason why they do not compile or do not fit the GPU."""
    cubins = []
    for step in plan.steps:
        if isinstance(result := build(step.unit), CompileFailure):
            return result.reason
        cubins.append(result)
    final = final_plan(plan, cubins, gpu)
    return final if isinstance(final, str) else (final, cubins)


def symbols_of(cubins: Sequence[Cubin]) -> tuple[str, ...]:
    """Return the symbols that an entry must record: none, if its hashes already say which kernels are launched."""
    return tuple(cubin.resources.symbol for cubin in cubins) if any(map(_is_ambiguous, cubins)) else ()


def _difference(entry: Entry, plan: Plan, cubins: list[Cubin], compiler: str) -> str | None:
    if not entry.cubins or not entry.launch:
        return "it records no cubin or launch"
    if tuple(cubin.hash for cubin in cubins) != entry.cubins:
        is_same = entry.compiler == compiler
        return "its cubin changed" if is_same else f"it was built with {entry.compiler}, and this is {compiler}"
    if plan.hash != entry.launch:
        return "its launch changed"
    if symbols_of(cubins) != entry.symbols:
        return (
            "it launches another kernel of its cubin" if entry.symbols else "it does not say which kernel it launched"
        )
    if not entry.estimated and entry.method != METHOD:
        return f"it was timed by the method {entry.method or 'that it does not name'}, and the method is now {METHOD}"
    return None


@lru_cache(maxsize=4096)
def _is_ambiguous(cubin: Cubin) -> bool:
    """Return whether another kernel of the cubin takes the same arguments, so that the same launch could run it."""
    if cubin.kernel_count == 1:
        return False
    names = re.findall(rb"\.nv\.info\.([^\0]+)", section(cubin.image, ".shstrtab"))
    others = {name.decode() for name in names} - {cubin.resources.symbol}
    return any(read_resources(cubin.image, name, "").param_sizes == cubin.resources.param_sizes for name in others)
