"""A kernel's C++ interface. It depends on the manifest's contract alone, so a re-tune never changes it."""

from kernelctl.build.cpp.text import StringTable, braces, check_distinct, identifier, literal
from kernelctl.spec.expr.parser import align_variable, stride_variable
from kernelctl.spec.manifest.model import Manifest, Tensor

_C_TYPES = {"f32": "float", "f64": "double"} | {
    f"{sign[0]}{bits}": f"std::{sign}{bits}_t" for sign in ("int", "uint") for bits in (8, 16, 32, 64)
}


class Signature:
    def __init__(self, manifest: Manifest, words: StringTable) -> None:
        self.manifest, self._words = manifest, words
        self.name = identifier(manifest.name)
        self.args_type = f"{manifest.name}_args"
        self.exported = [self.name, self.args_type, f"{manifest.name}_select", f"{manifest.name}_workspace_size"]
        self._fields: dict[str, str] = {}
        self._enums: list[str] = []
        self._values: dict[str, str] = {}  # each variable that a call supplies, from its arguments
        self._add_problem()
        for name, tensor in manifest.tensors.items():
            self._add_tensor(name, tensor)
        for name, scalar in manifest.scalars.items():
            self._add_field("double", identifier(name), "NAN" if scalar.default is None else repr(scalar.default))
        self.slots = {variable: slot for slot, variable in enumerate(self._values)}

    def declaration(self) -> list[str]:
        return [
            *self._enums,
            f"struct {self.args_type} {{",
            *(f"    {line}" for line in self._fields.values()),
            "};",
            "// Enqueues the kernel on a stream of the current context. It never synchronises.",
            f"{self._launch(' = {}')};",
            "// These two need no pointers: a null one counts as well aligned.",
            f"{self._query('select', 'Selection& selection', ' = {}')};",
            f"{self._query('workspace_size', 'std::size_t& bytes', ' = {}')};",
        ]

    def definition(self) -> list[str]:
        manifest, space = self.manifest, f"detail::k_{self.manifest.name}"
        values = f"std::array<detail::Int, {len(self._values)}>{braces(self._values.values())}"
        tensors = braces(f"args.{identifier(name)}" for name in manifest.tensors)
        scalars = braces(f"args.{identifier(name)}" for name in manifest.scalars)
        required = [
            f"    if (std::isnan(args.{identifier(name)}))\n"
            f"        return {{Code::invalid_argument, {literal(f'{name} is not set')}}};"
            for name, scalar in manifest.scalars.items()
            if scalar.default is None
        ]
        return [
            f"{self._launch()} {{",
            *required,
            f"    return detail::launch<{space}::kernel>({values}, {tensors}, {scalars}, stream, options);",
            "}",
            f"{self._query('select', 'Selection& selection')} {{",
            f"    return detail::select<{space}::kernel>({values}, options, selection);",
            "}",
            f"{self._query('workspace_size', 'std::size_t& bytes')} {{",
            "    Selection selection;",
            f"    const Status status = {manifest.name}_select(args, selection, options);",
            "    bytes = selection.workspace_bytes;",
            "    return status;",
            "}",
        ]

    def _launch(self, default: str = "") -> str:
        parameters = f"const {self.args_type}& args, CUstream stream, const Options& options{default}"
        return f"Status {self.name}({parameters}) noexcept"

    def _query(self, what: str, result: str, default: str = "") -> str:
        parameters = f"const {self.args_type}& args, {result}, const Options& options{default}"
        return f"Status {self.manifest.name}_{what}({parameters}) noexcept"

    def _add_field(self, c_type: str, name: str, default: str, remark: str = "") -> None:
        check_distinct([*self._fields, name], self.manifest.name)
        self._fields[name] = f"{c_type} {name} = {default};" + (f"  // {remark}" if remark else "")

    def _add_problem(self) -> None:
        for name, key in self.manifest.problem.items():
            field = identifier(name)
            self._values[name] = f"args.{field}"
            if key.choices and isinstance(key.choices[0], str):
                enum, members = f"{self.manifest.name}_{name}", [identifier(str(choice)) for choice in key.choices]
                check_distinct(members, f"{self.manifest.name}: {name}")
                self.exported.append(enum)
                self._enums.append(f"enum class {enum} {braces(members)};")
                self._add_field(enum, field, f"{enum}::{members[0]}")
                self._values[name] = f"detail::word_of(args.{field}, {braces(map(self._words, key.choices))})"
            elif key.choices:
                self._add_field(
                    "std::int64_t", field, str(key.choices[0]), f"one of {', '.join(map(str, key.choices))}"
                )
            else:
                self._add_field("std::int64_t", field, "unset", f"default: {key.default.text}" if key.default else "")

    def _add_tensor(self, name: str, tensor: Tensor) -> None:
        pointee = ("const " if tensor.role == "in" else "") + _C_TYPES.get(tensor.dtype.text, "void")
        remark = f"{tensor.role} {tensor.dtype.text}[{', '.join(extent.text for extent in tensor.shape)}]"
        self._add_field(
            f"{pointee}*", identifier(name), "nullptr", remark + (f" if {tensor.when.text}" if tensor.when else "")
        )
        self._values[align_variable(name)] = f"detail::alignment(args.{identifier(name)})"
        for axis in range(len(tensor.shape)):
            is_free = tensor.strides[axis].is_free
            self._values[stride_variable(name, axis)] = f"args.{name}_stride{axis}" if is_free else "unset"
            if is_free:
                self._add_field("std::int64_t", f"{name}_stride{axis}", "unset", "in elements")
