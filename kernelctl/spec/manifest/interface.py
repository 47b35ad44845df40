"""This module has what the readers of a manifest share: the kernel's interface, and readers of small values."""

import keyword
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelctl.errors import reading_input
from kernelctl.spec.document import DocValue
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.parser import SymbolTable
from kernelctl.spec.expr.tree import Expr, Value, constant, kind_of
from kernelctl.spec.manifest.model import Param, ProblemKey, Rule, Scalar, Tensor

DEVICE_NAMES = ("sms", "max_shared")
COST_NAMES = ("occupancy", "blocks", "bandwidth", "tensor_rate")

_RESERVED = {*DEVICE_NAMES, *COST_NAMES, "resident_clusters"}
_WORD = re.compile(r"[A-Za-z_][\w:]*( [A-Za-z_]\w*)*", re.ASCII)  # `fast`, `ns::tag`, `unsigned int`
_CPP_NAME = re.compile(r"&?(::)?[A-Za-z_][\w:]*( [A-Za-z_:][\w:]*| ?\*( ?const\b)?)*", re.ASCII)
_TEMPLATE_ARGUMENTS = re.compile(r"(?<=\w)<[\w:,*& -]*>", re.ASCII)


@dataclass(frozen=True)
class KernelInterface:
    """A `KernelInterface` is the part of a manifest that callers see, and that its variants refer to."""

    folder: Path | None
    names: SymbolTable
    problem: Mapping[str, ProblemKey]
    tensors: Mapping[str, Tensor]
    scalars: Mapping[str, Scalar]
    taken: frozenset[str]

    @reading_input()
    def path(self, item: DocValue, folder: bool = False) -> str:
        """Return a path relative to the kernel's folder, after checking that it exists."""
        if self.folder is not None:
            path = self.folder / item.text()
            if not (os.path.isdir(path) if folder else is_file(path)):  # noqa: PTH112 - see is_file
                raise item.error(f"no such {'folder' if folder else 'file'}: {path}")
        return item.text()

    def compile_time(self, params: Mapping[str, Param]) -> list[str]:
        """Return the names whose values are fixed when a variant with these params is compiled."""
        fixed = [name for name, param in params.items() if param.scope != "runtime"]
        return fixed + [name for name, key in self.problem.items() if key.choices]


def is_file(path: Path) -> bool:
    """Return whether a file exists. Unlike `Path.is_file`, this does not raise for a name that is too long."""
    return os.path.isfile(path)  # noqa: PTH113


def claim_name(name: str, item: DocValue, taken: set[str]) -> str:
    """Add a name to `taken`, and return it. One that is reserved or already there is an error."""
    if name in taken or name in _RESERVED or keyword.iskeyword(name):
        raise item.error(f"the name {name!r} is already in use")
    taken.add(name)
    return name


def read_values(item: DocValue, is_choice: bool = False) -> tuple[Value, ...]:
    """Return the values of a param or a compile-time choice. Only a param's may be any C++ type or function."""
    values: list[Value] = []
    for element in item.elements():
        if isinstance(element.value, str) and (_WORD.fullmatch if is_choice else _is_cpp_name)(element.value):
            values.append(element.value)
        elif isinstance(element.value, int) and abs(element.value) < 1 << 63:
            values.append(int(element.value))
        elif isinstance(element.value, float):
            values.append(element.number())
        elif not is_choice and isinstance(element.value, str) and element.value.count("<") > element.value.count(">"):
            raise element.expected("a whole type or function; put one that has a comma in quotes")
        else:
            raise element.expected("a number or a name")
    if not values:
        raise item.error("there must be at least one value")
    if len({kind_of(value) == "name" for value in values}) > 1:
        raise item.error("values must be all numbers or all names")
    if len(set(values)) < len(values):
        raise item.error("a value is listed twice")
    return tuple(values)


def _is_cpp_name(text: str) -> bool:
    """Return whether text names one type or function, such as `const float*` or `ns::silu<float, 4>`."""
    count = 1
    while count:
        text, count = _TEMPLATE_ARGUMENTS.subn("", text)
    return bool(_CPP_NAME.fullmatch(text))


def read_dtype(item: DocValue, names: SymbolTable, problem: Mapping[str, ProblemKey]) -> Expr:
    """Return an element type, which is fixed or is a compile-time choice among types."""
    selectors = [name for name, key in problem.items() if key.choices and set(key.choices) <= DTYPES.keys()]
    name = item.choice([*DTYPES, *selectors], "element type")
    return Expr(name, constant(name) if name in DTYPES else names.resolve(name))


def read_rules(item: DocValue, names: SymbolTable) -> tuple[Rule, ...]:
    """Return a list of conditions, each written alone or as `condition: message`."""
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
