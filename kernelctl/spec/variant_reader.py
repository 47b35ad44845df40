"""The `variants` of a manifest: tunables, legality and launches."""

import ast
import keyword
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernelctl.errors import InputError, unknown
from kernelctl.spec.document import Fields, Item
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr import CLUSTERS, TARGET, Expr, Node, Value, constant, kind_of
from kernelctl.spec.expr_parser import Names, stride_variable, syntax_list
from kernelctl.spec.manifest import (
    PROMOTIONS,
    SCALAR_FORMATS,
    Arg,
    Launch,
    MapArg,
    Param,
    ParamScope,
    PointerArg,
    ProblemKey,
    Rule,
    Scalar,
    ScalarArg,
    StructArg,
    Summation,
    Tensor,
    Variant,
    Workspace,
    WorkspaceKind,
)
from kernelctl.spec.target import all_targets, find_target, targets

MAX_COMBINATIONS = 20_000_000  # of one variant's params
DEVICE_NAMES = ("sms", "max_shared")
COST_NAMES = ("occupancy", "blocks", "bandwidth", "tensor_rate")
PLACEHOLDER = re.compile(r"\{(\w*)\}")

_SCOPES: tuple[ParamScope, ...] = ("macro", "constexpr", "template", "runtime")
_WORKSPACE_KINDS: tuple[WorkspaceKind, ...] = ("scratch", "zeroed", "self_resetting")
_RESERVED = {*DEVICE_NAMES, *COST_NAMES, "resident_clusters"}
_LAUNCH_KEYS = ["source", "entry", "grid", "block", "cluster", "shared", "args", "constants", "pdl"]
_BUILD_KEYS = ["include", "flags", "defines"]
_VARIANT_KEYS = [
    *["targets", "params", "default", "fast", "let", "require", "consider", "cost", "tensor_maps", "workspaces"],
    *["summation", "launches", *_LAUNCH_KEYS, *_BUILD_KEYS],
]
_WORD = re.compile(r"[A-Za-z_][\w:]*( [A-Za-z_]\w*)*", re.ASCII)  # `fast`, `ns::tag`, `unsigned int`


@dataclass(frozen=True)
class Contract:
    """The part of a manifest that its variants refer to."""

    folder: Path | None
    names: Names
    problem: Mapping[str, ProblemKey]
    tensors: Mapping[str, Tensor]
    scalars: Mapping[str, Scalar]
    taken: frozenset[str]


def claim(name: str, item: Item, taken: set[str]) -> str:
    if name in taken or name in _RESERVED or keyword.iskeyword(name):
        raise item.error(f"the name {name!r} is already in use")
    taken.add(name)
    return name


def read_values(item: Item) -> tuple[Value, ...]:
    values: list[Value] = []
    for element in item.elements():
        if isinstance(element.value, str) and _WORD.fullmatch(element.value):
            values.append(element.value)
        elif isinstance(element.value, int) and abs(element.value) < 1 << 63:
            values.append(int(element.value))
        elif isinstance(element.value, float):
            values.append(element.number())
        else:
            raise element.expected("a number or a name")
    if not values:
        raise item.error("there must be at least one value")
    if len({kind_of(value) == "name" for value in values}) > 1:
        raise item.error("values must be all numbers or all names")
    if len(set(values)) < len(values):
        raise item.error("a value is listed twice")
    return tuple(values)


def read_dtype(item: Item, names: Names, problem: Mapping[str, ProblemKey]) -> Expr:
    selectors = [name for name, key in problem.items() if key.choices and set(key.choices) <= DTYPES.keys()]
    name = item.choice([*DTYPES, *selectors], "element type")
    return Expr(name, constant(name) if name in DTYPES else names.resolve(name))


def read_rules(item: Item, names: Names) -> tuple[Rule, ...]:
    """Conditions, each alone or as `condition: message`."""
    rules = []
    for element in item.elements():
        if isinstance(element.value, dict) and len(element.value) == 1:
            [(text, message)] = element.value.items()
            condition = names.parse(element.holding(text))
            rules.append(Rule(condition, f"{element.holding(message).text()} (needs {condition.text})"))
        else:
            condition = names.parse(element)
            rules.append(Rule(condition, f"needs {condition.text}"))
    return tuple(rules)


def read_variant(name: str, item: Item, contract: Contract) -> Variant:
    return _VariantReader(item.fields(optional=_VARIANT_KEYS), contract, contract.tensors).variant(name)


def read_reference(item: Item, contract: Contract) -> Variant:
    """A CUDA reference. Beside each output it may take `marks(output)` and `scale(output)` to fill."""
    outputs = [name for name, tensor in contract.tensors.items() if tensor.role != "in"]
    buffers = [*contract.tensors, *(f"{part}({name})" for name in outputs for part in ("marks", "scale", "before"))]
    fields = item.fields(optional=["let", "launches", "workspaces", *_LAUNCH_KEYS, *_BUILD_KEYS])
    return _VariantReader(fields, contract, buffers).variant("reference")


class _VariantReader:
    def __init__(self, fields: Fields, contract: Contract, buffers: Collection[str]) -> None:
        self.fields, self.contract = fields, contract
        self.names = names = Names(contract.names)
        taken = set(contract.taken)
        self.params = {claim(name, item, taken): _param(item) for name, item in fields["params"].named().items()}
        if (size := math.prod(len(param.values) for param in self.params.values())) > MAX_COMBINATIONS:
            raise fields["params"].error(f"{size:,} combinations are more than the limit of {MAX_COMBINATIONS:,}")
        for name, param in self.params.items():
            names.declare(name, param.values)
        for name in (*DEVICE_NAMES, CLUSTERS):
            names.declare(name)
        if "target" not in names:  # a kernel's own use of the name comes first
            names.declare("target", list(all_targets()), variable=TARGET)
        if "launches" not in fields:
            names.define("resident_clusters", self._resident_clusters)
        lets = {claim(name, item, taken): item for name, item in fields["let"].named().items()}
        for name, item in lets.items():
            names.define(name, partial(self._let, item))
        for name in COST_NAMES:
            names.declare(name, [0] if name in ("occupancy", "blocks") else [0.0])
        for name in lets:
            names.resolve(name)
        self.workspaces = {
            claim(name, item, taken): self._workspace(item) for name, item in fields["workspaces"].named().items()
        }
        self.maps = {claim(name, item, taken): self._map(item) for name, item in fields["tensor_maps"].named().items()}
        self.buffers = [*buffers, *self.workspaces]

    def variant(self, name: str) -> Variant:
        fields = self.fields
        variant = Variant(
            name=name,
            targets=tuple(name for item in fields["targets"].elements() for name in _targets(item)) or tuple(targets()),
            launches=self._launches(),
            include=tuple(self._path(item, folder=True) for item in fields["include"].elements()),
            flags=tuple(item.text() for item in fields["flags"].elements()),
            defines={name: self._define(item) for name, item in fields["defines"].named().items()},
            params=self.params,
            default=self._default(),
            fast=self._fast() if "fast" in fields else None,
            require=read_rules(fields["require"], self.names),
            consider=read_rules(fields["consider"], self.names),
            workspaces=self.workspaces,
            cost=self.names.parse(fields["cost"], "int", "real") if "cost" in fields else None,
            summation=self._summation(name) if "summation" in fields else None,
        )
        for expr in _launch_expressions(variant):
            if used := expr.node.variables.intersection(COST_NAMES):
                raise fields.parent.error(f"in `{expr.text}`: only `cost` can use {min(used)}")
        return variant

    def _let(self, item: Item) -> Node:
        return self.names.parse(item, "int", "real", "name").node

    def _resident_clusters(self) -> Node:
        size = " * ".join(f"({extent.text})" for extent in self.names.parse_list(self.fields["cluster"])) or "1"
        return self.names.parse(self.fields["cluster"].holding(f"resident_clusters({size})")).node

    def _default(self) -> dict[str, Value]:
        """A param that `default` leaves out takes its first value."""
        given = self.fields["default"].fields(optional=self.params, what="parameter")
        return {
            name: given[name].choice(param.values) if name in given else param.values[0]
            for name, param in self.params.items()
        }

    def _fast(self) -> dict[str, tuple[Value, ...]]:
        given = self.fields["fast"].fields(optional=self.params, what="parameter")
        return {
            name: tuple(v.choice(self.params[name].values) for v in item.elements()) for name, item in given.items()
        }

    def _summation(self, variant: str) -> Summation:
        fields = self.fields["summation"].fields(optional=["family", "params", "when"])
        when = self.names.parse(fields["when"]) if "when" in fields else None
        if when and (others := when.node.variables - self.params.keys()):
            raise fields["when"].error(f"it can use only params, and {min(others)} is none")
        params = tuple(item.choice(self.params, "parameter") for item in fields["params"].elements())
        return Summation(fields["family"].identifier() if "family" in fields else variant, params, when)

    def _workspace(self, item: Item) -> Workspace:
        fields = item.fields(["kind", "bytes"])
        return Workspace(fields["kind"].choice(_WORKSPACE_KINDS, "kind"), self.names.parse(fields["bytes"]))

    def _map(self, item: Item) -> MapArg:
        fields = item.fields(["tensor", "box"], ["swizzle", "shape", "strides", "type", "promotion"])
        tensor = fields["tensor"].choice([*self.contract.tensors, *self.workspaces], "tensor")
        if tensor in self.workspaces and not fields.keys() >= {"type", "shape"}:
            raise item.error("a map over a workspace needs `type`, `shape` and `strides`")
        if "type" in fields:
            dtype = read_dtype(fields["type"], self.names, self.contract.problem)
        else:
            dtype = self.contract.tensors[tensor].dtype
        if ("shape" in fields) != ("strides" in fields):
            raise item.error("give both `shape` and `strides`, or neither")
        shape = self.names.parse_list(fields["shape"]) or self.contract.tensors[tensor].shape
        own_strides = (stride_variable(tensor, axis) for axis in range(len(shape)))
        strides = self.names.parse_list(fields.get("strides", item.holding(", ".join(own_strides))))
        box = self.names.parse_list(fields["box"])
        if not 1 <= len(shape) <= 5 or not len(box) == len(shape) == len(strides):
            raise item.error("box, shape and strides must have the same number of dimensions, from 1 to 5")
        promotion = fields["promotion"].choice(PROMOTIONS) if "promotion" in fields else PROMOTIONS[-1]
        return MapArg(tensor, dtype, box, self._integer(fields, "swizzle"), shape, strides, promotion)

    def _integer(self, fields: Fields, key: str) -> Expr:
        return self.names.parse(fields[key]) if key in fields else Expr("0", constant(0))

    def _launches(self) -> tuple[Launch, ...]:
        if "launches" not in self.fields:
            return (self._launch(self.fields),)
        launches = []
        for item in self.fields["launches"].elements():
            fields = item.fields(optional=[*_LAUNCH_KEYS, "when"])
            fields.update({key: self.fields[key] for key in _LAUNCH_KEYS if key in self.fields and key not in fields})
            launches.append(self._launch(fields))
        if not launches:
            raise self.fields["launches"].error("there must be at least one launch")
        return tuple(launches)

    def _launch(self, fields: Fields) -> Launch:
        for key in ("source", "entry", "grid", "block", "args"):
            if key not in fields:
                raise fields.parent.error(f"missing key {key!r}")
        return Launch(
            source=self._path(fields["source"]),
            entry=self._entry(fields["entry"]),
            grid=self._extents(fields["grid"]),
            block=self._extents(fields["block"]),
            cluster=self._extents(fields["cluster"]),
            shared=self._integer(fields, "shared"),
            args=tuple(self._arg(item, tree) for item, tree in syntax_list(fields["args"])),
            constants={k: v.choice(self.contract.tensors, "tensor") for k, v in fields["constants"].named().items()},
            pdl="pdl" in fields and fields["pdl"].flag(),
            when=self.names.parse(fields["when"]) if "when" in fields else None,
        )

    def _path(self, item: Item, folder: bool = False) -> str:
        if self.contract.folder is not None:
            path = self.contract.folder / item.text()
            if not (path.is_dir() if folder else path.is_file()):
                raise item.error(f"no such {'folder' if folder else 'file'}: {path}")
        return item.text()

    def _compile_time(self) -> list[str]:
        fixed = [name for name, param in self.params.items() if param.scope != "runtime"]
        return fixed + [name for name, key in self.contract.problem.items() if key.choices]

    def _define(self, item: Item) -> str | Expr:
        if isinstance(item.value, dict):
            value = self.names.parse(item.fields(["value"])["value"], "int", "real", "name")
            if late := value.node.variables.difference(self._compile_time()):
                raise item.error(f"a macro can use only compile-time values, and {min(late)} is not one")
            return value
        if isinstance(item.value, list):
            raise item.expected("a number, text or {value: EXPRESSION}")
        return "1" if item.value is None else str(int(item.value) if isinstance(item.value, bool) else item.value)

    def _entry(self, item: Item) -> str:
        fixed = self._compile_time()
        for name in PLACEHOLDER.findall(item.text()):
            if name not in fixed:
                raise item.error(unknown("compile-time value", name, fixed))
        return item.text()

    def _extents(self, item: Item) -> tuple[Expr, ...]:
        extents = self.names.parse_list(item)
        if len(extents) > 3:
            raise item.error(f"expected at most 3 extents, found {len(extents)}")
        return extents + (Expr("1", constant(1)),) * (3 - len(extents))

    def _arg(self, item: Item, tree: ast.expr) -> Arg:
        text = ast.unparse(tree)
        if text in self.buffers:
            return PointerArg(text)
        if text in self.maps:
            return self.maps[text]
        match tree:
            case ast.Call(func=ast.Name(id="struct"), args=[_, *_] as members, keywords=[]):
                return StructArg(tuple(self._arg(item, member) for member in members))
            case ast.Call(func=ast.Name(id="struct"), args=[], keywords=[_, *_] as named):
                names = tuple(_member_name(item, member.arg) for member in named)
                if len(set(names)) < len(names):
                    raise item.error("a struct names a member twice")
                return StructArg(tuple(self._arg(item, member.value) for member in named), names)
            case ast.Call(func=ast.Name(id="struct")):
                raise item.error("a struct needs members, and names for all of them or for none")
            case ast.Call(func=ast.Name(id="f32" | "f64" as c_type), args=[value], keywords=[]):
                if isinstance(value, ast.Name) and value.id in self.contract.scalars:
                    return ScalarArg(c_type, value.id)
                return ScalarArg(c_type, self.names.convert(item, value, "int", "real"))
            case ast.Call(func=ast.Name(id=c_type), args=[value], keywords=[]) if c_type in SCALAR_FORMATS:
                return ScalarArg(c_type, self.names.convert(item, value))
            case ast.Call(func=ast.Name(id=c_type)):
                raise item.error(unknown("argument type", c_type, [*SCALAR_FORMATS, "struct"]))
            case ast.Name(id=name) if name not in self.names and name not in self.contract.scalars:
                raise item.error(unknown("argument", name, [*self.buffers, *self.maps]))
        raise item.error(f"a scalar argument needs its C type, as in i32({text}) or f32({text})")


def _member_name(item: Item, written: str | None) -> str:
    """`in_` stands for `in`, which an expression cannot hold."""
    name = item.holding(written).identifier()
    return name[:-1] if name.endswith("_") and keyword.iskeyword(name[:-1]) else name


def arg_expressions(args: tuple[Arg, ...]) -> list[Expr]:
    found: list[Expr] = []
    for arg in args:
        if isinstance(arg, StructArg):
            found += arg_expressions(arg.fields)
        elif isinstance(arg, MapArg):
            found += [*arg.box, arg.swizzle, *arg.shape, *arg.strides]
        elif isinstance(arg, ScalarArg) and isinstance(arg.value, Expr):
            found.append(arg.value)
    return found


def _launch_expressions(variant: Variant) -> list[Expr]:
    found = [rule.condition for rule in (*variant.require, *variant.consider)]
    found += [workspace.size for workspace in variant.workspaces.values()]
    for launch in variant.launches:
        found += [*launch.grid, *launch.block, *launch.cluster, launch.shared, *arg_expressions(launch.args)]
        found += [launch.when] if launch.when else []
    return found


def _param(item: Item) -> Param:
    if not isinstance(item.value, dict):
        return Param(read_values(item), "macro")
    fields = item.fields(["values"], ["scope"])
    return Param(
        read_values(fields["values"]), fields["scope"].choice(_SCOPES, "scope") if "scope" in fields else "macro"
    )


def _targets(item: Item) -> list[str]:
    """A target, or a vendor for all of its targets."""
    of_vendor = [name for name, target in all_targets().items() if target.vendor == str(item.value).lower()]
    try:
        return of_vendor or [find_target(str(item.value)).name]
    except InputError as error:
        raise item.error(str(error)) from None
