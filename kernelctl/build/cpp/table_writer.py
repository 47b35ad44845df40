"""This module writes a kernel's tables as constant C++ data, of the types in tables.h."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from kernelctl.build.bundled_kernel import BundledKernel, TargetConfigs
from kernelctl.build.cpp.fitted_writer import FittedWriter
from kernelctl.build.cpp.text import StringTable, braces, literal
from kernelctl.compiler.cubin import Cubin
from kernelctl.runtime.select.lookup import Lookup
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate, Order, describe
from kernelctl.spec.plan import units_of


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
        manifest = self._kernel.manifest
        lookup = Lookup(manifest, self._kernel.tables)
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
        def config_of(entry: Entry) -> tuple[int, bool]:
            is_rejected = bool(lookup.rejections.against(entry.candidate, entry.problem, covered.target))
            return self._config_index(entry.candidate, covered), is_rejected

        groups, fitted = [], FittedWriter(self._span, self._slots, config_of)
        for group in lookup.tables.groups[(covered.target, *covered.choices.values())].values():
            entries = self._span("Entry", (self._entry(entry, *config_of(entry)) for entry in group.entries))
            models = self._span("FittedModel", (fitted(model) for model in group.models if not model.unusable))
            groups.append(braces([literal(group.gpu.name), group.gpu.sms, group.estimated, entries, models]))
        if covered.cost_model:
            models = self._span("FittedModel", [fitted(covered.cost_model)])
            groups.append(braces([literal(covered.target), covered.cost_model.gpu.sms, True, "{}", models]))
        choices = self._span("Int", map(self._strings, covered.choices.values()))
        fallbacks = self._span("int", (self._config_index(candidate, covered) for candidate in covered.fallbacks))
        return braces([self._strings(covered.target), choices, self._span("EntryGroup", groups), fallbacks])

    def _entry(self, entry: Entry, config: int, is_rejected: bool) -> str:
        size_range = entry.size_range
        values = {**entry.problem, **({size_range.axis: size_range.first} if size_range else {})}.values()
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
