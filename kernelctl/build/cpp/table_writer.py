"""This module writes a kernel's tables as constant C++ data, of the types in tables.h."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from kernelctl.build.bundled_kernel import BundledKernel, TargetConfigs
from kernelctl.build.cpp.fitted_writer import FittedWriter
from kernelctl.build.cpp.text import StringTable, braces, literal
from kernelctl.compiler.cubin import Cubin
from kernelctl.runtime.select.entry_group import EntryGroup
from kernelctl.runtime.select.lookup import Lookup
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate, Order, Problem, describe
from kernelctl.spec.manifest.specialize import config_for
from kernelctl.spec.plan import units_of

NO_CONFIG = -1


class TableWriter:
    """A `TableWriter` defines one kernel's `Kernel` object, and the constant arrays that it points to.

    Nothing here may need code to initialise it: g++ takes gigabytes to optimise a function that builds a large table.
    """

    def __init__(
        self,
        kernel: BundledKernel,
        slots: Mapping[str, int],
        strings: StringTable,
        image_index: Callable[[Cubin, str], int],
    ) -> None:
        self._kernel, self._slots, self._strings, self._image_index = kernel, slots, strings, image_index
        self._arrays: dict[tuple[str, str], str] = {}  # each array's name, by its element type and its contents
        self._configs: dict[str, int] = {}  # each config's index, by its initialiser
        self._orders: dict[Order | None, int] = {None: -1}

    def lines(self) -> Iterator[str]:
        """Yield the definitions. They refer to the functions that `PlanWriter` writes."""
        manifest, plain = self._kernel.manifest, self._kernel.plain
        lookup = Lookup(manifest, self._kernel.tables, plain=plain.lookup() if plain else None)
        targets = self._span("TargetConfigs", (self._target_configs(each, lookup) for each in self._kernel.coverage))
        lists = (manifest.choices, manifest.lookup_sizes, manifest.batch_sizes if lookup.batch_invariant else ())
        slots = [self._span("int", (self._slots[name] for name in names)) for names in lists]
        configs = self._span("Config", self._configs)
        kernel = [literal(manifest.name), len(manifest.tensors), *slots, "describe", configs, targets]
        for (element_type, contents), name in self._arrays.items():
            yield f"constexpr {element_type} {name}[] = {contents};"
        yield f"constexpr Kernel kernel{braces(kernel)};"

    def _span(self, element_type: str, elements: Iterable[object]) -> str:
        """Return a `Span` of the elements. Their array is defined once, after any arrays that they refer to."""
        if not (items := list(elements)):
            return "{}"
        is_struct = str(items[0]).startswith("{")
        contents = "{" + "".join(f"\n    {item}," for item in items) + "\n}" if is_struct else braces(items)
        return braces([self._arrays.setdefault((element_type, contents), f"array_{len(self._arrays)}"), len(items)])

    def _target_configs(self, covered: TargetConfigs, lookup: Lookup) -> str:
        manifest, choices, target = self._kernel.manifest, covered.choices, covered.target
        has_cubins = set(covered.borrowed or ())

        def own(entry: Entry) -> tuple[int, bool]:
            is_rejected = bool(lookup.rejections.against(entry.candidate, entry.problem, target))
            return self._config_index(entry.candidate, covered), is_rejected

        def borrowed(entry: Entry) -> tuple[int, bool]:
            config = config_for(manifest, entry.candidate)
            return self._config_index(config, covered) if config in has_cubins else NO_CONFIG, False

        groups = [self._group(group, choices, own) for group in lookup.tables.groups_of(choices, target)]
        if covered.cost_model:
            by_cost = EntryGroup(replace(covered.cost_model.gpu, name=target), True, [], (), [covered.cost_model])
            groups.append(self._group(by_cost, choices, own))
        lent = lookup.borrowed.lent(choices, target) if covered.borrowed is not None else []
        lenders = (self._span("EntryGroup", (self._group(each, choices, borrowed) for each in its)) for its in lent)
        return braces(
            [
                self._strings(target),
                self._span("Int", map(self._strings, choices.values())),
                self._span("EntryGroup", groups),
                self._span("Span<EntryGroup>", lenders),
                self._span("int", (self._config_index(candidate, covered) for candidate in covered.fallbacks)),
            ]
        )

    def _group(self, group: EntryGroup, choices: Problem, config_of: Callable[[Entry], tuple[int, bool]]) -> str:
        fitted = FittedWriter(self._span, self._slots, config_of)
        entries = self._span("Entry", (self._entry(entry, choices, *config_of(entry)) for entry in group.entries))
        models = self._span("FittedModel", (fitted(model) for model in group.models if not model.unusable))
        return braces([literal(group.gpu.name), group.gpu.sms, group.estimated, entries, models])

    def _entry(self, entry: Entry, choices: Problem, config: int, is_rejected: bool) -> str:
        """Return an entry's initialiser. A borrowed one is written as if it had this kernel's keys and choices."""
        size_range = entry.size_range
        given = {**entry.problem, **choices, **({size_range.axis: size_range.first} if size_range else {})}
        for name, key in self._kernel.manifest.problem.items():
            if name not in given:
                given[name] = key.default(given) if key.default else 0
        values = (given[name] for name in self._kernel.manifest.problem)
        problem = self._span("Int", map(self._strings, values))
        sizes = [self._slots[size_range.axis], size_range.last] if size_range else []
        return braces([problem, entry.sms or 0, config, is_rejected, *sizes])

    def _config_index(self, candidate: Candidate, covered: TargetConfigs) -> int:
        variant = candidate.variant
        units = units_of(self._kernel.manifest, candidate, covered.choices, covered.target)
        images = [self._image_index(self._kernel.cubins[unit], covered.target) for unit in units]
        params = [
            param.values.index(value) if any(isinstance(v, float) for v in param.values) else self._strings(value)
            for param, value in zip(variant.params.values(), candidate.config.values(), strict=True)
        ]
        order = self._orders.setdefault(candidate.order, len(self._orders))
        names = [f"plan_{variant.name}", literal(variant.name), literal(describe(candidate.config))]
        text = braces([*names, self._span("Int", params), self._span("int", images), order])
        return self._configs.setdefault(text, len(self._configs))
