"""This module checks that the configs which serve untuned sizes are still those that `tune` verified there."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from pathlib import Path

from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.pool import CompilerPool
from kernelctl.files import digest
from kernelctl.runtime.entry_check import Builder
from kernelctl.runtime.select.lookup import Lookup
from kernelctl.spec.expr.tree import Expr
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, Variant
from kernelctl.spec.plan import units_of
from kernelctl.spec.tables.table import Table
from kernelctl.spec.tables.verified import VerifiedConfig, config_key, read_verified


def describe_config(
    manifest: Manifest, config: Candidate, problem: Problem, target: str, is_fallback: bool, build: Builder
) -> VerifiedConfig | None:
    """Return the record that a config would get if it were verified now, or None if it does not compile."""
    cubins = [build(unit) for unit in units_of(manifest, config, problem, target)]
    compiled = [f"{cubin.hash} {cubin.resources.symbol}" for cubin in cubins if isinstance(cubin, Cubin)]
    if len(compiled) < len(cubins):
        return None
    launches, rules = _expressions(manifest, config.variant)
    return VerifiedConfig(
        config, manifest.choices_of(problem), digest(repr([compiled, launches]))[:16], rules, is_fallback
    )


def unverified_configs(manifest: Manifest, table: Table, pool: CompilerPool) -> Iterator[tuple[Problem, str]]:
    """Yield the compile-time choices and a reason for each config that the table's record does not vouch for.

    Winners and choices that have no record are passed over, since a table need not come with one.
    """
    if not (records := read_verified(manifest, Path(table.file))):
        return
    recorded = {choices for _, choices in records}
    winners = {config_key(manifest, each.candidate, each.problem): each.problem for each in table.all_entries}
    problems = {choices: problem for (_, choices), problem in winners.items() if choices in recorded}
    lookup, target = Lookup(manifest, [table]), table.gpu.target
    for choices, problem in problems.items():
        fallbacks = list(lookup.defaults.configs(problem, table.gpu))
        own = (config for config, its in winners if its == choices and (config, choices) in records)
        for config in dict.fromkeys([*fallbacks, *own]):
            if lookup.rejections.against(config, problem, target):
                continue
            record = records.get((config, choices))
            now = describe_config(manifest, config, problem, target, config in fallbacks, pool.build)
            if now and (reason := record.difference(now) if record else "has not been verified as a fallback"):
                yield now.choices, f"{config} {reason}"


@lru_cache(maxsize=256)
def _expressions(manifest: Manifest, variant: Variant) -> tuple[str, frozenset[str]]:
    """Return a hash of the expressions that a variant's plans come from, and a hash of each rule that bounds them."""
    tensors = {name: (t.dtype, t.shape, t.strides, t.align, t.when) for name, t in manifest.tensors.items()}
    launches = [replace(launch, source="", entry="") for launch in variant.launches]  # the cubins stand for those
    rules = frozenset(rule.condition.node.digest[:8] for rule in (*manifest.require, *variant.require))
    return digest(repr(_plain([tensors, launches, variant.workspaces, variant.partial_sums]))), rules


def _plain(value: object) -> object:
    """Return a part of a manifest as lists. A field at its default is left out, so that adding one changes no hash."""
    if isinstance(value, Expr):
        return value.node.digest
    if is_dataclass(value):
        values = ((field, getattr(value, field.name)) for field in fields(value) if field.name != "names")
        return [_plain((field.name, each)) for field, each in values if each != field.default]
    if isinstance(value, Mapping):
        return _plain(sorted(value.items()))
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
