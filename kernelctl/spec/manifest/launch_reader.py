"""This module reads a variant's launches: their geometry, their arguments and their tensor maps."""

import ast
import keyword
from collections.abc import Collection, Mapping

from kernelctl.errors import unknown
from kernelctl.spec.document import DocMapping, DocValue
from kernelctl.spec.expr.parser import SymbolTable, stride_variable, syntax_list
from kernelctl.spec.expr.tree import Expr, constant
from kernelctl.spec.manifest.interface import KernelInterface, claim_name, read_dtype
from kernelctl.spec.manifest.model import (
    PLACEHOLDER,
    PROMOTIONS,
    Arg,
    Launch,
    MapArg,
    Param,
    PointerArg,
    ScalarArg,
    StructArg,
)
from kernelctl.spec.manifest.shared_memory import read_shared
from kernelctl.spec.scalar_types import FLOAT_TYPES, SCALAR_TYPES, VECTOR_TYPES
from kernelctl.wording import counted

LAUNCH_KEYS = ["source", "entry", "grid", "block", "cluster", "shared", "args", "constants", "pdl", "cooperative"]


class LaunchReader:
    """A `LaunchReader` reads the launches of one variant, whose `fields`, `names` and `taken` names it is given."""

    def __init__(
        self,
        fields: DocMapping,
        interface: KernelInterface,
        names: SymbolTable,
        params: Mapping[str, Param],
        buffers: Collection[str],
        workspaces: Collection[str],
        taken: set[str],
    ) -> None:
        self.fields, self.interface, self.names, self.params = fields, interface, names, params
        self.buffers, self.workspaces = [*buffers, *workspaces], workspaces
        self.maps = {
            claim_name(name, item, taken): self._map(item) for name, item in fields["tensor_maps"].named().items()
        }

    def launches(self) -> tuple[Launch, ...]:
        """Return the launches in order. The variant's own launch keys are their defaults."""
        if "launches" not in self.fields:
            return (self._launch(self.fields),)
        launches = []
        for item in self.fields["launches"].elements():
            fields = item.fields(optional=[*LAUNCH_KEYS, "when"])
            fields.update({key: self.fields[key] for key in LAUNCH_KEYS if key in self.fields and key not in fields})
            launches.append(self._launch(fields))
        if not launches:
            raise self.fields["launches"].error("there must be at least one launch")
        return tuple(launches)

    def _map(self, item: DocValue) -> MapArg:
        fields = item.fields(["tensor", "box"], ["swizzle", "shape", "strides", "type", "promotion", "extends"])
        tensor = fields["tensor"].choice([*self.interface.tensors, *self.workspaces], "tensor")
        if tensor in self.workspaces and not fields.keys() >= {"type", "shape"}:
            raise item.error("a map over a workspace needs `type`, `shape` and `strides`")
        if "type" in fields:
            dtype = read_dtype(fields["type"], self.names, self.interface.problem)
        else:
            dtype = self.interface.tensors[tensor].dtype
        if ("shape" in fields) != ("strides" in fields):
            raise item.error("give both `shape` and `strides`, or neither")
        shape = self.names.parse_list(fields["shape"]) or self.interface.tensors[tensor].shape
        own_strides = (stride_variable(tensor, axis) for axis in range(len(shape)))
        strides = self.names.parse_list(fields.get("strides", item.holding(", ".join(own_strides))))
        box = self.names.parse_list(fields["box"])
        if not 1 <= len(shape) <= 5 or not len(box) == len(shape) == len(strides):
            raise item.error("box, shape and strides must have the same number of dimensions, from 1 to 5")
        promotion = fields["promotion"].choice(PROMOTIONS) if "promotion" in fields else PROMOTIONS[-1]
        return MapArg(tensor, dtype, box, self._integer(fields, "swizzle"), shape, strides, promotion)

    def _integer(self, fields: DocMapping, key: str) -> Expr:
        return self.names.parse(fields[key]) if key in fields else Expr("0", constant(0))

    def _launch(self, fields: DocMapping) -> Launch:
        for key in ("source", "entry", "grid", "block", "args"):
            if key not in fields:
                raise fields.parent.error(f"missing key {key!r}")
        shared, sized_types = read_shared(fields.get("shared", fields.parent.holding(0)), self.names)
        pdl, cooperative = (key in fields and fields[key].flag() for key in ("pdl", "cooperative"))
        if cooperative and pdl:
            raise fields["cooperative"].error("a cooperative launch cannot also have `pdl`")
        return Launch(
            source=self.interface.path(fields["source"]),
            entry=self._cpp_text(fields["entry"]),
            grid=self._extents(fields["grid"]),
            block=self._extents(fields["block"]),
            cluster=self._extents(fields["cluster"]),
            shared=shared,
            args=tuple(self._arg(item, tree) for item, tree in syntax_list(fields["args"])),
            constants={k: v.choice(self.interface.tensors, "tensor") for k, v in fields["constants"].named().items()},
            pdl=pdl,
            when=self.names.parse(fields["when"]) if "when" in fields else None,
            cooperative=cooperative,
            sized_types=tuple(self._cpp_text(fields["shared"].holding(each)) for each in sized_types),
        )

    def _cpp_text(self, item: DocValue) -> str:
        """Return a C++ name, after checking that each {NAME} in it is known at compile time."""
        fixed = self.interface.compile_time(self.params)
        for name in PLACEHOLDER.findall(item.text()):
            if name not in fixed:
                raise item.error(unknown("compile-time value", name, fixed))
        return item.text()

    def _extents(self, item: DocValue) -> tuple[Expr, ...]:
        extents = self.names.parse_list(item)
        if len(extents) > 3:
            raise item.error(f"expected at most 3 extents, found {len(extents)}")
        return extents + (Expr("1", constant(1)),) * (3 - len(extents))

    def _arg(self, item: DocValue, tree: ast.expr) -> Arg:
        text = ast.unparse(tree)
        if text in self.buffers:
            return PointerArg(text)
        if text in self.maps:
            return self.maps[text]
        match tree:
            case ast.Call(func=ast.Name(id="struct"), args=[_, *_] as members, keywords=[]):
                return StructArg(tuple(self._arg(item, member) for member in members))
            case ast.Call(func=ast.Name(id="struct"), args=[], keywords=[_, *_] as named):
                return self._named_members(item, named)
            case ast.Call(func=ast.Name(id="struct")):
                raise item.error("a struct needs members, and names for all of them or for none")
            case ast.Call(func=ast.Name(id=c_type), args=[value], keywords=[]) if c_type in SCALAR_TYPES:
                return self._scalar(item, c_type, value)
            case ast.Call(func=ast.Name(id=c_type), args=values, keywords=[]) if c_type in VECTOR_TYPES:
                return self._vector(item, c_type, values)
            case ast.Call(func=ast.Name(id=c_type)) if c_type in SCALAR_TYPES or c_type in VECTOR_TYPES:
                raise item.error(f"in `{text}`: {c_type} takes one value for each of its components, with no names")
            case ast.Call(func=ast.Name(id=c_type)):
                raise item.error(unknown("argument type", c_type, [*SCALAR_TYPES, "struct", *VECTOR_TYPES]))
            case ast.Name(id=name) if name not in self.names and name not in self.interface.scalars:
                raise item.error(unknown("argument", name, [*self.buffers, *self.maps]))
        raise item.error(f"a scalar argument needs its C type, as in i32({text}) or f32({text})")

    def _scalar(self, item: DocValue, c_type: str, value: ast.expr) -> ScalarArg:
        """Return an argument whose value is an expression, or a run-time scalar."""
        scalars, is_float = self.interface.scalars, c_type in FLOAT_TYPES
        if isinstance(value, ast.Name) and value.id in scalars:
            if scalars[value.id].kind == "float" and not is_float:
                raise item.error(f"{value.id} is a float, so it cannot be passed as {c_type}; make it an int or a bool")
            return ScalarArg(c_type, value.id)
        if used := [each.id for each in ast.walk(value) if isinstance(each, ast.Name) and each.id in scalars]:
            raise item.error(f"{used[0]} is a run-time scalar, which is passed alone, as in {c_type}({used[0]})")
        if is_float:
            return ScalarArg(c_type, self.names.convert(item, value, "int", "real"))
        return ScalarArg(c_type, self.names.convert(item, value))

    def _vector(self, item: DocValue, c_type: str, values: list[ast.expr]) -> StructArg:
        """Return a vector, such as `float2(a, b)`. As in CUDA, the components that a `dim3` leaves out are 1."""
        element, lanes, alignment = VECTOR_TYPES[c_type]
        if c_type == "dim3":
            values = [*values, *[ast.Constant(1)] * (lanes - len(values))]
        if len(values) != lanes:
            raise item.error(f"{c_type} has {counted(lanes, 'component')}, and is given {len(values)}")
        return StructArg(tuple(self._scalar(item, element, value) for value in values), alignment=alignment)

    def _named_members(self, item: DocValue, named: list[ast.keyword]) -> StructArg:
        """Return a struct whose members have names. Each element of an array counts as a member, such as `ends[0]`."""
        names = [_member_name(item, member.arg) for member in named]
        if len(set(names)) < len(names):
            raise item.error("a struct names a member twice")
        members: dict[str, Arg] = {}
        for name, member in zip(names, named, strict=True):
            place = item.child(member.arg, ast.unparse(member.value))
            if not isinstance(member.value, ast.List):
                members[name] = self._arg(place, member.value)
            elif member.value.elts:
                members |= {f"{name}[{index}]": self._arg(place, each) for index, each in enumerate(member.value.elts)}
            else:
                raise place.error("an array needs elements")
        return StructArg(tuple(members.values()), tuple(members))


def _member_name(item: DocValue, written: str | None) -> str:
    """Return a member's name in the source. `in_` stands for `in`, which an expression cannot hold."""
    name = item.holding(written).identifier()
    return name[:-1] if name.endswith("_") and keyword.iskeyword(name[:-1]) else name
