"""A kernel's manifest and tables as C++: the functions and data that the hand-written headers work from."""

from collections.abc import Callable, Iterator, Sequence

from kernelctl.build.bundled_kernel import BundledKernel, TargetConfigs
from kernelctl.build.cpp.signature import Signature
from kernelctl.build.cpp.text import CppExprWriter, StringTable, braces, literal
from kernelctl.compiler.cubin import Cubin
from kernelctl.runtime.select.lookup import Lookup
from kernelctl.spec.abi import offsets
from kernelctl.spec.expr.parser import align_variable
from kernelctl.spec.expr.tree import TARGET
from kernelctl.spec.manifest.model import (
    PROMOTIONS,
    Arg,
    Candidate,
    Launch,
    MapArg,
    Order,
    PointerArg,
    Rule,
    StructArg,
    Variant,
    describe,
)
from kernelctl.spec.plan import units_of
from kernelctl.spec.tables.table import Entry
from kernelctl.spec.target import targets

_INTEGERS = {"i32": "std::int32_t", "u32": "std::uint32_t", "i64": "std::int64_t", "u64": "std::uint64_t"}
_OTHERS = {"f32": "float", "f64": "double", "bool": "bool"}


class KernelWriter:
    def __init__(
        self, contents: BundledKernel, signature: Signature, words: StringTable, image_of: Callable[[Cubin, str], int]
    ) -> None:
        self._contents, self._manifest, self._words, self._image_of = contents, contents.manifest, words, image_of
        self._slots = signature.slots
        self._variables = {variable: f"s.values[{slot}]" for variable, slot in self._slots.items()}
        self._variables |= {"sms": "s.gpu.sms", "max_shared": "s.gpu.max_shared", TARGET: "s.gpu.target"}
        self._configs: dict[str, int] = {}
        self._orders: dict[Order | None, int] = {None: -1}

    def lines(self) -> Iterator[str]:
        manifest = self._manifest
        lookup = Lookup(manifest, self._contents.tables)
        coverage = [self._coverage(covered, lookup) for covered in self._contents.coverage]
        yield f"namespace k_{manifest.name} {{"
        yield from self._describe()
        for variant in dict.fromkeys(candidate.variant for candidate, _ in self._contents.uses()):
            yield from self._plan(variant)
        lists = (manifest.choices, manifest.selectors, manifest.batch_sizes if lookup.batch_invariant else ())
        slots = [braces(self._slots[name] for name in names) for names in lists]
        yield "inline const Kernel& kernel() {"
        head = ", ".join([literal(manifest.name), str(len(manifest.tensors)), *slots, "describe"])
        yield f"    static const Kernel& kept = *new Kernel{{{head}, {{"
        yield from (f"        {config}," for config in self._configs)
        yield "    }, {"
        yield from (f"        {covered}," for covered in coverage)
        yield "    }};\n    return kept;\n}"
        yield f"}}  // namespace k_{manifest.name}"

    def _describe(self) -> Iterator[str]:
        manifest, cpp = self._manifest, CppExprWriter(self._variables, self._words)
        body = []
        for name, key in manifest.problem.items():
            value = self._variables[name]
            if key.choices:
                allowed = " || ".join(f"{value} == {self._words(choice)}" for choice in key.choices)
                body.append(f"if (!s.require({allowed}, {literal(f'{name} is not one of its choices')})) return;")
                continue
            if key.default:
                body.append(f"if ({value} == unset) {value} = {cpp(key.default)};")
            body.append(f"if (!s.require({value} >= 0, {literal(f'{name} is not set, or is negative')})) return;")
        for index, (name, tensor) in enumerate(manifest.tensors.items()):
            slot, rank = self._slots[align_variable(name)], len(tensor.shape)
            strides = braces(cpp(stride.nominal) if stride.nominal else "unset" for stride in tensor.strides)
            message = literal(f"{name} is null or misaligned, or has an impossible shape or stride")
            facts = f"{cpp(tensor.dtype)}, {tensor.align}, {str(tensor.role != 'in').lower()}, {cpp.all(tensor.shape)}"
            call = f"s.tensor({index}, {slot}, {facts}, {strides}, {message});"
            body.append(
                f"if (!{cpp(tensor.when)}) s.absent_tensor({slot}, {rank}); else {call}" if tensor.when else call
            )
        body += _rules(manifest.require, cpp, "return")
        yield from _function("void describe(Scope& s)", cpp, body)

    def _plan(self, variant: Variant) -> Iterator[str]:
        params = {name: f"s.params[{index}]" for index, name in enumerate(variant.params)}
        for name, param in variant.params.items():
            if any(isinstance(value, float) for value in param.values):  # real numbers travel in a table of their own
                params[name] = f"std::array<double, {len(param.values)}>{braces(param.values)}[{params[name]}]"
        cpp = CppExprWriter(self._variables | params, self._words)
        body = _rules(variant.require, cpp, "return false")
        body += [f"plan.add_region(s, Kind::{each.kind}, {cpp(each.size)});" for each in variant.workspaces.values()]
        for index, launch in enumerate(variant.launches):
            body.append(f"if ({cpp(launch.when)}) {{" if launch.when else "{")
            body += [f"    {line}" for line in self._step(variant, index, launch, cpp)]
            body.append("}")
        body.append('return s.require(true, "");')
        yield from _function(f"bool plan_{variant.name}(Scope& s, Plan& plan)", cpp, body)

    def _step(self, variant: Variant, index: int, launch: Launch, cpp: CppExprWriter) -> Iterator[str]:
        with_pdl = [f"s.gpu.target == {self._words(target.name)}" for target in targets().values() if target.pdl]
        geometry = [cpp.all(launch.grid), cpp.all(launch.block), cpp.all(launch.cluster), cpp(launch.shared)]
        pdl = " || ".join(with_pdl) if launch.pdl else False
        step = braces([index, *geometry, pdl, braces(offsets(launch.args))])
        yield f"Step& step = plan.steps.emplace_back(Step{step});"
        yield "if (!step.check_geometry(s)) return false;"
        yield from self._arguments(variant, launch.args, 0, cpp)
        for symbol, name in launch.constants.items():
            tensor = list(self._manifest.tensors).index(name)
            constant = braces([literal(symbol), tensor, f"std::size_t(s.tensors[{tensor}].bytes)", 0])
            yield f"if (s.tensors[{tensor}].exists) step.constants.push_back({constant});"

    def _arguments(self, variant: Variant, args: Sequence[Arg], base: int, cpp: CppExprWriter) -> Iterator[str]:
        tensors = list(self._manifest.tensors)
        for start, arg in zip(offsets(args), args, strict=False):
            offset = base + start
            if isinstance(arg, StructArg):
                yield from self._arguments(variant, arg.fields, offset, cpp)
            elif isinstance(arg, PointerArg | MapArg):
                buffer = [*tensors, *variant.workspaces].index(
                    arg.buffer if isinstance(arg, PointerArg) else arg.tensor
                )
                guard = f"if (s.tensors[{buffer}].exists) " if buffer < len(tensors) else ""
                if isinstance(arg, PointerArg):
                    yield f"{guard}step.pointers.push_back({braces([offset, buffer])});"
                else:
                    view = [cpp(arg.dtype), *map(cpp.all, (arg.shape, arg.strides, arg.box)), cpp(arg.swizzle)]
                    view.append(str(PROMOTIONS.index(arg.promotion)))
                    yield f"{guard}step.put_map(s, {offset}, {buffer}, {', '.join(view)});"
            elif isinstance(arg.value, str):
                scalar = list(self._manifest.scalars).index(arg.value)
                yield f"step.scalars.push_back({braces([offset, scalar, arg.type == 'f64'])});"
            elif arg.type in _INTEGERS:
                yield f"step.put_integer<{_INTEGERS[arg.type]}>(s, {offset}, {cpp(arg.value)});"
            else:
                yield f"step.put({offset}, {_OTHERS[arg.type]}({cpp(arg.value)}));"

    def _coverage(self, covered: TargetConfigs, lookup: Lookup) -> str:
        groups = []
        for group in lookup.groups[(covered.target, *covered.choices.values())].values():
            listed = "{" + "".join(f"\n            {self._entry(entry, covered)}," for entry in group.entries) + "}"
            groups.append(braces([literal(group.gpu.name), group.gpu.sms, group.estimated, listed]))
        fallbacks = braces(self._config(candidate, covered) for candidate in covered.fallbacks)
        choices = braces(map(self._words, covered.choices.values()))
        return braces([self._words(covered.target), choices, braces(groups), fallbacks])

    def _entry(self, entry: Entry, covered: TargetConfigs) -> str:
        span, config = entry.span, self._config(entry.candidate, covered)
        problem = braces(map(self._words, {**entry.problem, **({span.axis: span.first} if span else {})}.values()))
        return braces([problem, entry.sms or 0, config, *([self._slots[span.axis], span.last] if span else [])])

    def _config(self, candidate: Candidate, covered: TargetConfigs) -> int:
        variant = candidate.variant
        units = units_of(self._manifest, candidate, covered.choices, covered.target)
        images = braces(self._image_of(self._contents.cubins[unit], covered.target) for unit in units)
        params = braces(
            param.values.index(value) if any(isinstance(v, float) for v in param.values) else self._words(value)
            for param, value in zip(variant.params.values(), candidate.config.values(), strict=True)
        )
        order = self._orders.setdefault(candidate.order, len(self._orders))
        names = [f"plan_{variant.name}", literal(variant.name), literal(describe(candidate.config))]
        text = braces([*names, params, images, order])
        return self._configs.setdefault(text, len(self._configs))


def _rules(rules: Sequence[Rule], cpp: CppExprWriter, leave: str) -> list[str]:
    return [f"if (!s.require({cpp(rule.condition)}, {literal(rule.message)})) {leave};" for rule in rules]


def _function(head: str, cpp: CppExprWriter, body: list[str]) -> list[str]:
    return [f"inline {head} {{", *(f"    {line}" for line in [*cpp.lets.values(), *body]), "}"]
