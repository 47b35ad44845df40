"""This module writes a kernel's public C++ interface. It follows the manifest alone, so a re-tune never changes it."""

from collections.abc import Iterator
from typing import NamedTuple

from kernelctl.build.cpp.names import check_distinct, identifier, second_spelling
from kernelctl.build.cpp.text import C_TYPES, StringTable, braces, comment, literal
from kernelctl.spec.expr.parser import align_variable, stride_variable
from kernelctl.spec.manifest.model import Manifest, Scalar, Tensor

_NOT_SET = "std::numeric_limits<double>::quiet_NaN()"


class _Field(NamedTuple):
    c_type: str
    name: str
    default: str
    remark: str = ""


def rows_variable(tensor: str) -> str:
    """Return the variable that holds how many rows a caller has allocated for an output of partial sums."""
    return f"rows({tensor})"


def _scalar_field(name: str, scalar: Scalar) -> _Field:
    """Return the field of a run-time scalar. A bool is an integer here, so that it can be `unset`."""
    if scalar.kind == "float":
        return _Field("double", identifier(name), _NOT_SET if scalar.default is None else repr(scalar.default))
    default = "unset" if scalar.default is None else str(int(scalar.default))
    remark = "true or false" if scalar.kind == "bool" else f"from {scalar.allowed[0]} to {scalar.allowed[-1]}"
    return _Field("std::int64_t", identifier(name), default, remark)


class Signature:
    """A `Signature` writes one kernel's enums, its struct of arguments and its functions."""

    def __init__(self, manifest: Manifest, strings: StringTable) -> None:
        self.manifest, self._strings = manifest, strings
        self._name = identifier(manifest.name)
        self._args, self._select, self._size = (
            f"{manifest.name}_{suffix}" for suffix in ("args", "select", "workspace_size")
        )
        self._rows = {name: f"{manifest.name}_{name}_rows" for name, tensor in manifest.tensors.items() if tensor.rows}
        self._fields: list[_Field] = []
        self._enums: list[tuple[str, list[str]]] = []
        self._values: dict[str, str] = {}  # each variable of the expressions, as C++ that reads it from `args`
        self._add_problem()
        for name, tensor in manifest.tensors.items():
            self._add_tensor(name, tensor)
        for name, scalar in manifest.scalars.items():
            self._fields.append(_scalar_field(name, scalar))
        check_distinct((field.name for field in self._fields), manifest.name)
        self.slots = {variable: slot for slot, variable in enumerate(self._values)}
        # The names in the header's namespace, and all the names that the manifest gives rise to.
        self.exported = [self._name, self._args, self._select, self._size, *(enum for enum, _ in self._enums)]
        self.exported += self._rows.values()
        enumerators = [member for _, members in self._enums for member in members]
        self.names = [*self.exported, *enumerators, *(field.name for field in self._fields)]

    def declaration(self) -> Iterator[str]:
        """Yield the lines that every source file sees."""
        for enum, members in self._enums:
            aliases = [f"{alias} = {member}" for member in members if (alias := second_spelling(member, members))]
            yield f"enum class {enum} {braces([*members, *aliases])};"
        yield f"struct {self._args} {{"
        for c_type, name, default, remark in self._fields:
            member = f"{c_type} {name} = {default};"
            if alias := second_spelling(name, self.names):
                member = f"union {{ {member} {c_type} {alias}; }};"
            yield f"    {member}" + (f"  {comment(remark)}" if remark else "")
        yield "};"
        yield "// Enqueues the kernel on a stream of the current context. It never synchronises."
        yield f"{self._head(self._name, '::CUstream stream', ' = {}')};"
        if alias := second_spelling(self._name, self.names):
            head = self._head(alias, "::CUstream stream", " = {}")
            yield f"inline {head} {{ return {self._name}(args, stream, options); }}"
        yield "// These two need no pointers: a null one counts as well aligned."
        yield f"{self._head(self._select, 'Selection& selection', ' = {}')};"
        yield f"{self._head(self._size, 'std::size_t& bytes', ' = {}')};"
        for name, function in self._rows.items():
            yield comment(f"Gives the first extent to allocate {name} with, which suits every config. It needs no GPU.")
            yield f"Status {function}(const {self._args}& args, std::int64_t& rows) noexcept;"

    def definition(self) -> Iterator[str]:
        """Yield the definitions of the functions."""
        manifest, kernel = self.manifest, f"detail::k_{self.manifest.name}::kernel"
        values = f"std::array<detail::Int, {len(self._values)}>{braces(self._values.values())}"
        tensors = braces(f"args.{identifier(name)}" for name in manifest.tensors)
        scalars = braces(
            f"{{double(args.{identifier(name)}), {0 if scalar.kind == 'float' else f'args.{identifier(name)}'}}}"
            for name, scalar in manifest.scalars.items()
        )
        yield f"{self._head(self._name, '::CUstream stream')} {{"
        for name, scalar in manifest.scalars.items():
            value, allowed = f"args.{identifier(name)}", scalar.allowed
            if scalar.kind != "float":
                message = f"{name} is not set, or is outside {allowed[0]} to {allowed[-1]}"
                yield f"    if ({value} < {allowed[0]} || {value} > {allowed[-1]})"
                yield f"        return {{Code::invalid_argument, {literal(message)}}};"
            elif scalar.default is None:
                yield f"    if (std::isnan({value}))"
                yield f"        return {{Code::invalid_argument, {literal(f'{name} is not set')}}};"
        yield f"    return detail::launch<{kernel}>({values}, {tensors}, {scalars}, stream, options);"
        yield "}"
        yield f"{self._head(self._select, 'Selection& selection')} {{"
        yield f"    return detail::select({kernel}, {values}, options, selection);"
        yield "}"
        yield f"{self._head(self._size, 'std::size_t& bytes')} {{"
        yield "    Selection selection;"
        yield f"    const Status status = {self._select}(args, selection, options);"
        yield "    bytes = selection.workspace_bytes;"
        yield "    return status;"
        yield "}"
        for name, function in self._rows.items():
            yield f"Status {function}(const {self._args}& args, std::int64_t& rows) noexcept {{"
            yield f"    return detail::first_extent({kernel}, {values}, {list(manifest.tensors).index(name)}, rows);"
            yield "}"

    def _head(self, function: str, parameter: str, default: str = "") -> str:
        return f"Status {function}(const {self._args}& args, {parameter}, const Options& options{default}) noexcept"

    def _add_problem(self) -> None:
        for name, key in self.manifest.problem.items():
            field = identifier(name)
            self._values[name] = f"args.{field}"
            if key.choices and isinstance(key.choices[0], str):
                enum = identifier(f"{self.manifest.name}_{name}")
                members = [identifier(str(choice)) for choice in key.choices]
                check_distinct(members, f"{self.manifest.name}: {name}")
                self._enums.append((enum, members))
                self._fields.append(_Field(enum, field, f"{enum}::{members[0]}"))
                self._values[name] = f"detail::string_id(args.{field}, {braces(map(self._strings, key.choices))})"
            elif key.choices:
                remark = f"one of {', '.join(map(str, key.choices))}"
                self._fields.append(_Field("std::int64_t", field, str(key.choices[0]), remark))
            else:
                remark = f"default: {key.default.text}" if key.default else ""
                self._fields.append(_Field("std::int64_t", field, "unset", remark))

    def _add_tensor(self, name: str, tensor: Tensor) -> None:
        pointee = ("const " if tensor.role == "in" else "") + C_TYPES.get(tensor.dtype.text, "void")
        remark = f"{tensor.role} {tensor.dtype.text}[{', '.join(extent.text for extent in tensor.shape)}]"
        remark += f" if {tensor.when.text}" if tensor.when else ""
        self._fields.append(_Field(f"{pointee}*", identifier(name), "nullptr", remark))
        self._values[align_variable(name)] = f"detail::alignment(args.{identifier(name)})"
        for axis, stride in enumerate(tensor.strides):
            self._values[stride_variable(name, axis)] = f"args.{name}_stride{axis}" if stride.is_free else "unset"
            if stride.is_free:
                self._fields.append(_Field("std::int64_t", f"{name}_stride{axis}", "unset", "in elements"))
        if tensor.rows:
            self._values[rows_variable(name)] = f"args.{name}_rows"
            self._fields.append(_Field("std::int64_t", f"{name}_rows", "unset", f"from {self._rows[name]}()"))
