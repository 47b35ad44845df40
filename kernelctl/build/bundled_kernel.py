"""This module chooses what goes into a bundle: the configs that the tables name, borrowed ones, and fallbacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError, KernelctlError
from kernelctl.runtime.entry_check import launchable
from kernelctl.runtime.select.by_cost import UntunedModels
from kernelctl.runtime.select.lookup import Lookup
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted.cost_model import model_of
from kernelctl.spec.fitted.model import FittedModel
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.manifest.specialize import config_for
from kernelctl.spec.plan import CompileUnit, IllegalConfig, make_plan, units_of
from kernelctl.spec.space import fast_substitute, is_fast, open_requirements
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import GpuModel, all_targets, targets


@dataclass(frozen=True)
class TargetConfigs:
    """A `TargetConfigs` has a fallback for every legal size, on one target and with one set of compile-time choices."""

    target: str
    choices: Problem
    fallbacks: list[Candidate]
    cost_model: FittedModel | None = None  # if there is no table
    borrowed: list[Candidate] | None = None  # similar kernels' configs, or None if these choices borrow nothing

    @property
    def configs(self) -> list[Candidate]:
        by_cost = (entry.candidate for entry in (self.cost_model.entries if self.cost_model else ()))
        return [*self.fallbacks, *by_cost, *(self.borrowed or ())]


class PlainKernel(NamedTuple):
    """A `PlainKernel` is the kernel that another specialises, with the tables to borrow from."""

    manifest: Manifest
    tables: list[Table]

    def lookup(self) -> Lookup:
        return Lookup(self.manifest, self.tables)


@dataclass
class BundledKernel:
    """A `BundledKernel` is one kernel's part of a bundle."""

    manifest: Manifest
    tables: list[Table]
    coverage: list[TargetConfigs]
    plain: PlainKernel | None = None
    cubins: dict[CompileUnit, Cubin] = field(default_factory=dict)

    def for_cuda(self) -> "BundledKernel":
        """Return this kernel without its AMD targets, which the C++ header cannot launch."""
        tables = [table for table in self.tables if table.gpu.target in targets()]
        return replace(self, tables=tables, coverage=[each for each in self.coverage if each.target in targets()])

    def configs(self) -> list[tuple[Candidate, Problem, str]]:
        """Return each config to compile, once, with its compile-time choices and its target."""
        uses: list[tuple[Candidate, Problem, str]] = []
        for table in self.tables:
            uses += [(e.candidate, self.manifest.choices_of(e.problem), table.gpu.target) for e in table.all_entries]
        uses += [(c, covered.choices, covered.target) for covered in self.coverage for c in covered.configs]
        return list({(use[0], *use[1].values(), use[2]): use for use in uses}.values())

    def units(self) -> Iterator[tuple[Candidate, CompileUnit]]:
        """Yield each config with each of its compile units."""
        for candidate, choices, target in self.configs():
            for unit in units_of(self.manifest, candidate, choices, target):
                yield candidate, unit


def select_tables(tables: Sequence[Table], target_names: Sequence[str], gpus: Sequence[str]) -> list[Table]:
    """Return the tables for the named targets and GPU models. A model keeps its target's estimates too.

    Another table stays without its entries if it has rejections, since those count on every GPU.
    """

    def is_named(table: Table) -> bool:
        gpu = table.gpu
        return (not target_names or gpu.target in target_names) and (not gpus or gpu.name in (*gpus, gpu.target))

    kept = (table for table in tables if is_named(table) or table.rejected)
    return [table if is_named(table) else replace(table, entries=(), models=()) for table in kept]


def with_shared_targets(manifest: Manifest, tables: Sequence[Table], target_names: Sequence[str]) -> list[str]:
    """Return the named targets, and those that their GPUs may run this kernel as.

    An sm86 card also runs sm80 cubins. So naming either target takes in the other, if only that has the card's tables.
    """
    tuned, added = {table.gpu for table in tables if table.all_entries}, []
    for name in target_names:
        card = all_targets()[name].card
        added.append(card.running(manifest.usable_targets(card), tuned).target)
        added += [gpu.target for gpu in tuned if name in gpu.targets]
    return list(dict.fromkeys([*target_names, *sorted(added)]))


def gather(
    manifest: Manifest,
    tables: list[Table],
    target_names: Sequence[str],
    problems: Sequence[Problem],
    fast: bool,
    borrowing: Sequence[Problem] = (),
    plain: PlainKernel | None = None,
) -> BundledKernel:
    """Return a kernel's part of a bundle, not yet compiled.

    `problems` add their compile-time choices to those of the tables. With neither, the default choices are built.
    The choices of `borrowing` also get the configs that lookup can borrow for them.
    """
    wanted = [*(entry.problem for table in tables for entry in table.all_entries), *problems]
    wanted = wanted or [{name: manifest.problem[name].choices[0] for name in manifest.choices}]
    distinct = {tuple(choices.values()): choices for choices in map(manifest.choices_of, wanted)}
    lookup = Lookup(manifest, tables, plain=plain.lookup() if plain else None)
    may_borrow = set() if fast else set(map(manifest.choices_key, borrowing))

    def needs_no_model(choices: Problem, gpu: GpuModel) -> bool:
        return fast or lookup.batch_invariant or lookup.tables.has_any(choices, gpu)

    coverage, cost_models = [], UntunedModels(manifest, lookup.rejections, needs_no_model)
    for target in all_targets().values():
        if target.name not in target_names or not manifest.variants_for(target.name):
            continue
        gpus = [target.card, *(table.gpu for table in tables if table.gpu.target == target.name)]
        for _, choices in sorted(distinct.items()):
            fallbacks = []
            for gpu in {gpu.max_shared: gpu for gpu in gpus}.values():
                for candidate in lookup.defaults.configs(choices, gpu):
                    quick = fast_substitute(candidate, fast)
                    covers_as_much = open_requirements(manifest, quick, choices, gpu) == open_requirements(
                        manifest, candidate, choices, gpu
                    )
                    is_rejected = lookup.rejections.against(quick, choices, target.name)
                    fallbacks.append(quick if covers_as_much and not is_rejected else candidate)
            borrowed = _borrowed(lookup, choices, gpus) if manifest.choices_key(choices) in may_borrow else None
            model = cost_models(choices, target.card) if borrowed is None else None
            coverage.append(TargetConfigs(target.name, choices, list(dict.fromkeys(fallbacks)), model, borrowed))
    if not coverage:
        raise InputError(f"{manifest.name} has no variant for {', '.join(target_names)}")
    tables = [_with_fast_configs(manifest, table) if fast else table for table in tables]
    return BundledKernel(manifest, tables, coverage, plain if any(c.borrowed is not None for c in coverage) else None)


def _borrowed(lookup: Lookup, choices: Problem, gpus: Sequence[GpuModel]) -> list[Candidate] | None:
    """Return the borrowed configs that may run on these GPUs of one target.

    Return None unless some GPU model lends any, and has no fitted selector for these choices.
    """
    manifest, gpu = lookup.tables.manifest, max(gpus, key=lambda each: each.max_shared)
    groups = [group for groups in lookup.borrowed.lent(choices, gpu.target) for group in groups]
    fitted = {group.gpu.name for group in lookup.tables.groups_of(choices, gpu.target) if group.models}
    if all(group.gpu.name in fitted for group in groups):
        return None
    configs = dict.fromkeys(config_for(manifest, entry.candidate) for group in groups for entry in group.all_entries)
    legal = (each for each in filter(None, configs) if open_requirements(manifest, each, choices, gpu) is not None)
    return [each for each in legal if not lookup.rejections.against(each, choices, gpu.target)]


def compile_all(kernels: Sequence[BundledKernel], pool: CompilerPool) -> None:
    """Fill in each kernel's cubins, or raise KernelctlError for the first config that does not compile."""
    for kernel in kernels:
        for _, unit in kernel.units():
            pool.submit(unit)
    for kernel in kernels:
        kernel.coverage = [_without_broken_extras(kernel.manifest, each, pool) for each in kernel.coverage]
        for candidate, unit in kernel.units():
            if isinstance(result := pool.build(unit), CompileFailure):
                raise KernelctlError(f"{kernel.manifest.name} {candidate} for {unit.target}: {result.reason}")
            kernel.cubins[unit] = result


def _without_broken_extras(manifest: Manifest, covered: TargetConfigs, pool: CompilerPool) -> TargetConfigs:
    """Return the same without the borrowed configs and its cost model's that do not build. Nobody asked for them."""

    def compiles(config: Candidate) -> bool:
        units = units_of(manifest, config, covered.choices, covered.target)
        return all(isinstance(pool.build(unit), Cubin) for unit in units)

    def works(entry: Entry) -> bool:
        try:
            built = launchable(make_plan(entry.case(manifest), entry.candidate), pool.build, entry.gpu)
        except IllegalConfig:  # a default that is for other problems
            built = None
        return not isinstance(built, str) and compiles(entry.candidate)

    variants = covered.cost_model.variants if covered.cost_model else ()
    kept = [config for variant in variants for config in variant.configs if works(config.entry)]
    borrowed = covered.borrowed and list(filter(compiles, covered.borrowed))
    return replace(covered, cost_model=model_of(manifest, kept), borrowed=borrowed)


def _with_fast_configs(manifest: Manifest, table: Table) -> Table:
    """Return the table with each entry outside the fast subset made an estimate within it, or else dropped."""
    entries = []
    for entry in table.entries:
        quick = fast_substitute(entry.candidate, fast=True)
        try:
            make_plan(entry.case(manifest), quick)
        except IllegalConfig:
            continue
        if is_fast(quick):
            estimate = Entry(entry.problem, quick, entry.gpu, entry.sms, size_range=entry.size_range)
            entries.append(entry if quick == entry.candidate else estimate)
    return replace(table, entries=tuple(entries), models=())
