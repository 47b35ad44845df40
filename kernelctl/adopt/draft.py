"""This module drafts a manifest from a kernel's signature, with a TODO for all that the signature does not show."""

import keyword
from collections.abc import Sequence

from kernelctl.adopt.cuda_signature import CudaSignature, CudaSource, Declaration
from kernelctl.adopt.known_macros import header_defining
from kernelctl.errors import InputError
from kernelctl.spec import yaml_text
from kernelctl.spec.manifest.interface import COST_NAMES, DEVICE_NAMES

GUESS = 16  # for a tunable with no default: a legal tile, block side or unroll count in most kernels
_SPELLINGS = {
    "f64": "double",
    "f32": "float",
    "f16": "half, __half",
    "bf16": "nv_bfloat16, __nv_bfloat16",
    "e4m3": "__nv_fp8_e4m3",
    "e5m2": "__nv_fp8_e5m2",
    "i8": "int8_t, char, signed char",
    "i16": "int16_t, short",
    "i32": "int32_t, int",
    "i64": "int64_t, long, long int, long long, long long int, ptrdiff_t",
    "u8": "uint8_t, unsigned char",
    "u16": "uint16_t, unsigned short",
    "u32": "uint32_t, unsigned, unsigned int",
    "u64": "uint64_t, size_t, unsigned long, unsigned long long",
    "bool": "bool",
}
_TYPES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split(", ")}
RESERVED = {*DEVICE_NAMES, *COST_NAMES, *keyword.kwlist, "stream", "workspace", "kernel", "resident_clusters"}
_MAX_NESTING = 8  # of structs


class Draft:
    """A `Draft` is the manifest, the reference and the workload that `init --from` writes for one kernel."""

    def __init__(self, source: CudaSource, kernel: CudaSignature, undefined: Sequence[str] = ()) -> None:
        """Draft a kernel. `undefined` are names that the compiler missed: tunables, or macros of a missing header."""
        self._source, self._kernel = source, kernel
        self._taken = {*RESERVED, *source.macro_defaults, *undefined, *(each.name for each in kernel.template)}
        self._types: dict[str, str] = {}
        macros = dict.fromkeys(undefined, GUESS) | source.macro_defaults
        self.params = {name: f"[{value}]" for name, value in macros.items() if not header_defining(name)}
        self._flags = [f"--pre-include={name}" for name in dict.fromkeys(map(header_defining, undefined)) if name]
        self.sizes: list[str] = []
        self.scalars: list[str] = []
        self.tensors: dict[str, tuple[str, str]] = {}  # role and element type
        template = [self._template_argument(each) for each in kernel.template]
        self.entry = kernel.name + (f"<{', '.join(template)}>" if template else "")
        self.args = [self._argument(each, 0) for each in kernel.parameters]
        self.sizes = self.sizes or [self._unique_name("n")]
        if not self._tensors_with_role("out"):
            raise InputError(f"{kernel.name} has no pointer that it may write through, so it has no output to check")

    def manifest(self, name: str, source_path: str) -> str:
        """Return the text of the manifest."""
        size = self.sizes[0]
        lines = [
            "# yaml-language-server: $schema=kernel.schema.json",
            yaml_text.pair("name", name),
            "problem:",
            *(f"  {key}: int" for key in self.sizes),
            "tensors:  # TODO: the shapes, and `inout` for an output that is also read",
            *(f"  {key}: {role} {dtype}[{size}]" for key, (role, dtype) in self.tensors.items()),
            *(["scalars:", *(f"  {key}: float" for key in self.scalars)] if self.scalars else []),
            "reference: reference.py:reference  # TODO: write it",
            "tolerance: {relative: 1e-5, of_scale: 1e-5}  # TODO: wider for 16-bit types, or `exact`",
            "variants:",
            "  main:",
            f"    {yaml_text.pair('source', source_path)}",
            f"    {yaml_text.pair('entry', self.entry)}",
            *([f"    {yaml_text.pair('flags', self._flags)}"] if self._flags else []),
            "    params:  # TODO: the values to try",
            *(f"      {key}: {values}" for key, values in self.params.items()),
            "    # TODO: the launch, which may use the params",
            f"    grid: cdiv({size}, 256)",
            "    block: 256",
            f"    args: {', '.join(self.args)}",
        ]
        return "\n".join(lines) + "\n"

    def reference(self) -> str:
        """Return the text of a reference that has the right parameters, and raises until it is written."""
        outputs = ", ".join(f'"{name}": ...' for name in self._tensors_with_role("out"))
        return (
            f"def reference({', '.join([*self._tensors_with_role('in'), *self.sizes, *self.scalars])}):\n"
            f'    """Tensors arrive as NumPy arrays. Return {{{outputs}}}."""\n'
            '    raise NotImplementedError("write what the kernel should compute")\n'
        )

    def workload(self) -> str:
        """Return the text of a workload with one problem."""
        row = yaml_text.line({"kernel": ".", **dict.fromkeys(self.sizes, 1024)})
        return f"# TODO: the problems to tune and to bench. Lists multiply out.\n- {row}\n"

    def _tensors_with_role(self, role: str) -> list[str]:
        return [name for name, (its_role, _) in self.tensors.items() if its_role == role]

    def _unique_name(self, name: str) -> str:
        """Reserve and return a name, with underscores added if it is taken."""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _template_argument(self, parameter: Declaration) -> str:
        """Return what `entry` passes for a template parameter. An integer or a bool becomes a tunable."""
        default = parameter.default
        if parameter.type in ("typename", "class"):
            self._types[parameter.name] = default or "float"
            return self._types[parameter.name]
        if parameter.type == "bool":
            values = "1, 0" if default == "true" else "0, 1"
        elif default and not default.isdecimal():
            return default
        else:
            values = str(default or GUESS)
        self.params[parameter.name] = f"{{values: [{values}], scope: template}}"
        return f"{{{parameter.name}}}"

    def _argument(self, parameter: Declaration, depth: int) -> str:
        """Return what `args` passes for a parameter, and declare the tensors and values that this needs."""
        spelled = self._source.resolved(self._types.get(parameter.type, parameter.type))
        dtype = _TYPES.get(spelled)
        if not parameter.stars and depth < _MAX_NESTING and (members := self._source.members(spelled)):
            named = (
                f"{each.name}{'_' * keyword.iskeyword(each.name)}={self._argument(each, depth + 1)}" for each in members
            )
            return f"struct({', '.join(named)})"
        name = self._unique_name(parameter.name)
        if parameter.stars == 1:
            element = dtype if dtype and dtype != "bool" else "u8"  # bytes stand for any other type
            self.tensors[name] = ("in" if parameter.is_const else "out", element)
        elif not parameter.stars and dtype in ("f32", "f64"):
            self.scalars.append(name)
        elif not parameter.stars and dtype in ("i32", "u32", "i64", "u64", "bool"):
            self.sizes.append(name)
        else:
            raise InputError(
                f"{self._kernel.name}: cannot draft the parameter `{parameter.type}{'*' * parameter.stars} "
                f"{parameter.name}`; run `kernelctl init` without --from, and edit the manifest that it writes"
            )
        return name if parameter.stars else f"{dtype}({name})"
