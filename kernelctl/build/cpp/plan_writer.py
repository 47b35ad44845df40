"""This module writes a manifest's rules and launches as C++ functions, which fill in the types of planning.h."""

from collections.abc import Iterator, Mapping, Sequence

from kernelctl.build.cpp.signature import rows_variable
from kernelctl.build.cpp.text import C_TYPES, CppExprWriter, StringTable, braces, literal
from kernelctl.spec.abi import offsets
from kernelctl.spec.expr.parser import align_variable
from kernelctl.spec.expr.tree import TARGET
from kernelctl.spec.manifest.model import (
    PROMOTIONS,
    RESIDENT_BLOCKS,
    Arg,
    Launch,
    Manifest,
    MapArg,
    PointerArg,
    Rule,
    StructArg,
    Variant,
    type_size_variable,
)
from kernelctl.spec.scalar_types import INTEGER_RANGES
from kernelctl.spec.target import targets

_C_TYPES = C_TYPES | {"f16": "NarrowFloat<5>", "bf16": "NarrowFloat<8>"}


class PlanWriter:
    """A `PlanWriter` writes a kernel's `describe` function, and a `plan_VARIANT` function for each variant."""

    def __init__(self, manifest: Manifest, slots: Mapping[str, int], strings: StringTable) -> None:
        self._manifest, self._slots, self._strings = manifest, slots, strings
        self._variables = {variable: f"s.values[{slot}]" for variable, slot in slots.items()}
        self._variables |= {"sms": "s.gpu.sms", "max_shared": "s.gpu.max_shared", TARGET: "s.gpu.target"}

    def lines(self, variants: Sequence[Variant]) -> Iterator[str]:
        """Yield the functions' definitions."""
        yield from self._describe()
        for variant in variants:
            yield from self._plan(variant)

    def _describe(self) -> Iterator[str]:
        manifest, cpp = self._manifest, CppExprWriter(self._variables, self._strings)
        body = []
        for name, key in manifest.problem.items():
            value = self._variables[name]
            if key.choices:
                allowed = " || ".join(f"{value} == {self._strings(choice)}" for choice in key.choices)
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
            call = f"s.tensor({index}, {slot}, {literal(name)}, {facts}, {strides}, {message});"
            body.append(
                f"if (!{cpp(tensor.when)}) s.absent_tensor({slot}, {rank}); else {call}" if tensor.when else call
            )
            if tensor.rows:
                given, layout = self._variables[rows_variable(name)], f"s.tensors[{index}]"
                message = literal(f"{name}_rows is not what {manifest.name}_{name}_rows() gives")
                check = f"s.require({given} == {layout}.axes[0].extent, {message});"
                body.append(f"if (s.needs_pointers && {layout}.exists) {check}")
            if allowed_views := [i for i, other in enumerate(manifest.tensors) if other in tensor.may_alias]:
                body.append(f"s.tensors[{index}].may_alias = {braces(allowed_views)};")
        body += _rules(manifest.require, cpp, "return")
        yield from _function("void describe(Scope& s)", cpp, body)

    def _plan(self, variant: Variant) -> Iterator[str]:
        params = {name: f"s.params[{index}]" for index, name in enumerate(variant.params)}
        for name, param in variant.params.items():
            if any(isinstance(value, float) for value in param.values):  # a config holds a real number's index
                params[name] = f"std::array<double, {len(param.values)}>{braces(param.values)}[{params[name]}]"
        most_types = max(len(launch.sized_types) for launch in variant.launches)
        compiled = {type_size_variable(index): f"image.type_sizes[{index}]" for index in range(most_types)}
        cpp = CppExprWriter(self._variables | params | compiled | {RESIDENT_BLOCKS: "s.resident_blocks"}, self._strings)
        body = _rules(variant.require, cpp, "return false")
        if variant.uses_resident_blocks:
            body += _count_resident_blocks(variant, cpp)
        for name, rows in variant.partial_sums.items():
            tensor = list(self._manifest.tensors).index(name)
            body.append(f"if (s.tensors[{tensor}].exists) plan.write_rows(s, {tensor}, {cpp(rows)});")
        body += [
            f"plan.add_region(s, WorkspaceKind::{each.kind}, {cpp(each.size)});" for each in variant.workspaces.values()
        ]
        for index, launch in enumerate(variant.launches):
            body.append(f"if ({cpp(launch.when)}) {{" if launch.when else "{")
            body += [f"    {line}" for line in self._launch(variant, index, launch, cpp)]
            body.append("}")
        body.append('return s.require(true, "");')
        yield from _function(f"bool plan_{variant.name}(Scope& s, Plan& plan)", cpp, body)

    def _launch(self, variant: Variant, index: int, launch: Launch, cpp: CppExprWriter) -> Iterator[str]:
        with_pdl = [f"s.gpu.target == {self._strings(target.name)}" for target in targets().values() if target.pdl]
        geometry = [cpp.all(launch.grid), cpp.all(launch.block), cpp.all(launch.cluster), cpp(launch.shared)]
        pdl = " || ".join(with_pdl) if launch.pdl else False
        fields = braces([index, *geometry, pdl, launch.cooperative, braces(offsets(launch.args))])
        if launch.sized_types:
            yield _image_of(index)
        yield f"PlannedLaunch& launch = plan.launches.emplace_back(PlannedLaunch{fields});"
        yield "if (!launch.check_geometry(s)) return false;"
        yield from self._arguments(variant, launch.args, 0, cpp)
        for symbol, name in launch.constants.items():
            tensor = list(self._manifest.tensors).index(name)
            constant = braces([literal(symbol), tensor, f"std::size_t(s.tensors[{tensor}].bytes)"])
            yield f"if (s.tensors[{tensor}].exists) launch.constants.push_back({constant});"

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
                    yield f"{guard}launch.pointers.push_back({braces([offset, buffer])});"
                else:
                    view = [cpp(arg.dtype), *map(cpp.all, (arg.shape, arg.strides, arg.box)), cpp(arg.swizzle)]
                    view.append(str(PROMOTIONS.index(arg.promotion)))
                    yield f"{guard}launch.put_map(s, {offset}, {buffer}, {', '.join(view)});"
            elif isinstance(arg.value, str):
                scalar = list(self._manifest.scalars).index(arg.value)
                yield f"launch.scalars.push_back({braces([offset, scalar, f'store_scalar<{_C_TYPES[arg.type]}>'])});"
            elif arg.type in INTEGER_RANGES:
                yield f"launch.put_integer<{_C_TYPES[arg.type]}>(s, {offset}, {cpp(arg.value)});"
            else:
                yield f"launch.put({offset}, {_C_TYPES[arg.type]}({cpp(arg.value)}));"


def _image_of(launch: int) -> str:
    return f"const Image& image = images[s.images[{launch}]];"


def _count_resident_blocks(variant: Variant, cpp: CppExprWriter) -> Iterator[str]:
    """Yield the lines that set `s.resident_blocks`, as `make_plan` does in Python."""
    yield "Int per_sm = INT64_MAX;"
    for index, launch in enumerate(variant.launches):
        if launch in variant.resident_launches:
            x, y, z = map(cpp, launch.block)
            yield f"if ({cpp(launch.when)}) {{" if launch.when else "{"
            yield f"    {_image_of(index)}"
            yield f"    const Int threads = s.mul(s.mul({x}, {y}), {z});"
            yield f"    per_sm = std::min(per_sm, image.blocks_per_sm(threads, {cpp(launch.shared)}));"
            yield "}"
    yield "s.resident_blocks = s.gpu.sms * (per_sm == INT64_MAX || per_sm == 0 ? 1 : per_sm);"


def _rules(rules: Sequence[Rule], cpp: CppExprWriter, leave: str) -> list[str]:
    return [f"if (!s.require({cpp(rule.condition)}, {literal(rule.message)})) {leave};" for rule in rules]


def _function(head: str, cpp: CppExprWriter, body: list[str]) -> list[str]:
    """Return a function's lines. It runs once for each shape, and marking it cold saves much time in the compiler."""
    return [f"[[gnu::cold]] inline {head} {{", *(f"    {line}" for line in [*cpp.lets.values(), *body]), "}"]
