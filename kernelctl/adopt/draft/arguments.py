"""This module drafts a kernel's `args`, with the tensors, sizes and scalars that they need."""

import keyword
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from kernelctl.adopt.cuda.expressions import without_casts
from kernelctl.adopt.cuda.pointers import KernelBody
from kernelctl.adopt.cuda.signature import CudaSignature, Declaration
from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.cuda.structs import Values, is_variable, member_values, selectors
from kernelctl.adopt.cuda.tokens import Tokens, integer, split, text_of
from kernelctl.adopt.draft.tunables import Tunables, evaluate
from kernelctl.errors import InputError
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.scalar_types import FLOAT_TYPES, SCALAR_TYPES, VECTOR_TYPES

_COMPLEX = {"c64": "float2", "c128": "double2"}  # as they are passed by value
_TAG = re.compile(r"(std::)?(integral|bool)_constant\b")  # an empty struct, which takes one byte
_OUTPUT_MAP = re.compile(r"[CDO]$|(^|_)[cdo](_|$)|[Oo]ut")
_NULL = ("nullptr", "NULL", "0")


@dataclass
class DraftTensor:
    """A `DraftTensor` is one of the draft's tensors. An extent is "" where the kernel's code does not show it."""

    pointer: str  # its name in the source
    role: str
    dtype: str
    lanes: int = 1  # of a vector type, such as float4
    shape: tuple[str, ...] = ()


class Arguments:
    """`Arguments` are the parts of a draft that come from a kernel's parameters."""

    def __init__(
        self, source: CudaSource, kernel: CudaSignature, body: KernelBody, tunables: Tunables, taken: Collection[str]
    ) -> None:
        self._source, self._kernel, self._body, self._tunables = source, kernel, body, tunables
        self._taken = {*taken, *tunables.params}
        self._launch = next((use for use in tunables.uses if use.configuration), None)
        self.sizes: dict[str, int | None] = {}  # with the value that the source launches, if it shows one
        self.defaults: dict[str, float] = {}  # of sizes and scalars
        self.scalars: dict[str, str] = {}  # each with its kind
        self.tensors: dict[str, DraftTensor] = {}
        self.tensor_maps: dict[str, str] = {}  # to the tensor of each
        self.size_of_parameter: dict[str, str] = {}
        self.size_passed_as: dict[tuple[str, ...], str] = {}  # by the tokens that the launch passes for it
        self.untraced: list[str] = []  # the sizes that the launch passes as neither a number nor a plain variable
        passed = self._launch.arguments if self._launch else []
        passed = passed if len(passed) <= len(kernel.parameters) else []
        self.args = [
            self._argument(each, passed[index] if index < len(passed) else None)
            for index, each in enumerate(kernel.parameters)
        ]
        self.constants = {each.name: self._constant(each, length) for each, length in source.constant_arrays(kernel)}
        if self.tensor_maps and all(each.role == "in" for each in self.tensors.values()):
            last = next((name for name in self.tensor_maps if _OUTPUT_MAP.search(name)), [*self.tensor_maps][-1])
            self.tensors[self.tensor_maps[last]].role = "out"
        if all(each.role == "in" for each in self.tensors.values()):
            raise InputError(f"{kernel.name} has no pointer that it may write through, so it has no output to check")

    def unique_name(self, name: str) -> str:
        """Reserve and return a name, with underscores added if it is taken."""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def add_size(self, name: str, value: int | None = None) -> str:
        """Add a problem size, and return its name in the manifest."""
        self.sizes[name := self.unique_name(name)] = value
        return name

    def _argument(self, parameter: Declaration, passed: Tokens | None, inner: Values | None = None) -> str:
        """Return what `args` passes for a parameter or a member. `passed` is what the source's own launch passes.

        For a struct within a struct, `inner` has what the launch passes for its members.
        """
        if (chosen := self._tunables.types.get(parameter.type)) and (known := self._source.type_named(chosen)):
            parameter = replace(parameter, type=known.type, members=known.members)
        elif chosen:
            parameter = replace(parameter, type=chosen)
        value = self._source.lex(parameter.default) if passed is None and parameter.default else passed
        if (vector := _COMPLEX.get(parameter.dtype or "")) and not parameter.stars:
            parameter = replace(self._source.type_named(vector) or parameter, name=parameter.name)
        if parameter.type == "CUtensorMap" and not parameter.stars:
            name = self.unique_name(parameter.name or "map")
            self.tensor_maps[name] = tensor = self.unique_name(f"{name}_data")
            self.tensors[tensor] = DraftTensor("", "in", "bf16", shape=("", ""))
            return name
        if parameter.stars and parameter.default and value and text_of(value) in _NULL:
            return "u64(0)"
        if _TAG.match(parameter.type) and not parameter.stars:
            return "u8(0)"
        if parameter.stars == 1:
            return self._tensor(parameter)
        if not parameter.stars and parameter.members:
            if inner is None and passed and self._launch:
                inner = member_values(self._source, parameter, passed, self._launch.before)
            return self._struct(parameter, value if passed is None else None, inner or {}, passed)
        if parameter.stars or parameter.dtype not in SCALAR_TYPES:
            raise InputError(
                f"{self._kernel.name}: cannot draft the parameter `{parameter.type}{'*' * parameter.stars} "
                f"{parameter.name}`; run `kernelctl init` without --from, and edit the manifest that it writes"
            )
        is_scalar = parameter.dtype in (*FLOAT_TYPES, "bool")
        return f"{parameter.dtype}({self._scalar(parameter, value) if is_scalar else self._size(parameter, passed)})"

    def _tensor(self, pointer: Declaration) -> str:
        members = pointer.members or ()
        dtype, lanes = pointer.dtype, 1
        if len({each.type for each in members}) == 1 and not any(each.stars for each in members):
            dtype, lanes = members[0].dtype, len(members)
        role = "in" if pointer.is_const else self._body.role(pointer.name)
        if role == "in" and not pointer.is_const and not self._has_other_output(pointer):
            role = "out"
        name = self.unique_name(pointer.name or "unnamed")
        self.tensors[name] = DraftTensor(pointer.name, role, dtype if dtype and dtype in DTYPES else "u8", lanes)
        return name

    def _has_other_output(self, pointer: Declaration) -> bool:
        """Return whether the kernel seems to write through some other parameter."""
        others = [member for each in self._kernel.parameters for member in (each, *(each.members or ()))]
        return any(each.stars and not each.is_const and self._body.role(each.name) != "in" for each in others)

    def _struct(self, parameter: Declaration, default: Tokens | None, values: Values, passed: Tokens | None) -> str:
        """Return a struct or a vector by value. A default such as `make_uint3(0, 0, 0)` gives each member's default."""
        members = list(parameter.members or ())
        start = next((index for index, word in enumerate(default or ()) if word in ("(", "{")), None)
        given = split(default[start + 1 : -1]) if default and start is not None else []
        is_vector = members[0].name in ("", "x") and len({each.type for each in members}) == 1
        kind = (
            spelled if (spelled := parameter.type.removeprefix("__").removeprefix("nv_")) in VECTOR_TYPES else "struct"
        )
        texts = []
        for index, (selector, member) in enumerate(selectors(parameter)):
            name = f"{parameter.name}_{member.name or index}" if is_vector else member.name
            value = text_of(given[index]) if len(given) == len(members) else None
            label = f"{member.name}{'_' * keyword.iskeyword(member.name)}=" if member.name and kind == "struct" else ""
            inner = {path[len(selector) :]: each for path, each in values.items() if path[: len(selector)] == selector}
            spelled_as = (*passed, *selector) if passed and is_variable(passed) else None
            text = self._argument(replace(member, name=name, default=value), inner.get((), spelled_as), inner)
            bare = text.partition("(")[2][:-1]
            if spelled_as and not member.members and bare in self.sizes:
                self.size_passed_as.setdefault(spelled_as, bare)  # the grid may read the member back
            texts.append(label + text if kind == "struct" else bare)
        return f"{kind}({', '.join(texts)})"

    def _scalar(self, parameter: Declaration, value: Tokens | None) -> str:
        name = self.unique_name(parameter.name or "unnamed")
        self.scalars[name] = "bool" if parameter.dtype == "bool" else "float"
        if value and len(value) == 1 and self._launch:
            value = self._launch.definition(value[0]) or self._source.definition(value[0]) or value
        if self.scalars[name] == "bool":
            word = "".join(value or "")
            self.defaults |= {name: word in ("true", "1")} if word in ("true", "false", "1", "0") else {}
            return name
        with suppress(ValueError):
            if abs(number := float("".join(value or "").rstrip("fF"))) < 1e300:
                self.defaults[name] = number
        return name

    def _size(self, parameter: Declaration, passed: Tokens | None) -> str:
        """Return an integer argument: a new problem size, one that the launch has passed already, or a default of 0."""
        default = evaluate(self._source.lex(parameter.default or ""), self._source, None) if passed is None else None
        if default is not None and default <= 0:
            return str(default)
        key = tuple(without_casts(passed or ()))
        if len(key) == 1 and (param := self._tunables.aliases.get(key[0], key[0])) in self._tunables.params:
            return param
        if not (name := self.size_passed_as.get(key)):
            value = default or evaluate(key, self._source, self._launch)
            is_small = DTYPES[parameter.dtype or ""].size == 1  # the usual size would not fit
            name = self.add_size(parameter.name or "unnamed", 1 if is_small and value is None else value)
            self.defaults |= {name: default} if default else {}
            self.size_passed_as |= {key: name} if key and integer(text_of(key)) is None else {}
            is_plain = len(key) == 1 and not (self._launch and self._launch.definition(key[0]))
            self.untraced += [name] * (value is None and not is_plain)
        self.size_of_parameter[parameter.name] = name
        return name

    def _constant(self, variable: Declaration, length: int) -> str:
        name = self.unique_name(variable.name.rpartition("::")[2])
        dtype = variable.dtype if variable.dtype and variable.dtype in DTYPES else "u8"
        self.tensors[name] = DraftTensor("", "in", dtype, shape=(str(length),))
        return name
