"""This module reads a launch's `shared`, the one expression that may take the `sizeof` a C++ type."""

import re

from kernelctl.spec.document import DocValue
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.parser import SymbolTable
from kernelctl.spec.expr.tree import Expr
from kernelctl.spec.manifest.model import type_size_variable

_SIZEOF = re.compile(r"\bsizeof\s*\(")
_CPP_TYPE = re.compile(r"[\w\s:<>,()\[\]{}*&|^~!=?+/%.-]+", re.ASCII)


def read_shared(item: DocValue, outer: SymbolTable) -> tuple[Expr, tuple[str, ...]]:
    """Return the expression and the C++ types in it. The size of each type is a variable of the expression."""
    if not isinstance(item.value, str):
        return outer.parse(item), ()
    names, written = SymbolTable(outer), " ".join(item.value.split())
    types: list[str] = []
    text, rest = "", written
    while (found := _SIZEOF.search(rest)) and (end := _closing_bracket(rest, found.end())):
        operand = rest[found.end() : end].strip()
        if operand[:1] in "'\"" or operand in DTYPES.keys() - {"bool"} or outer.is_element_type(operand):
            text += rest[: end + 1]
        elif _CPP_TYPE.fullmatch(operand):
            names.declare(name := f"sizeof_type_{len(types) + 1}", variable=type_size_variable(len(types)))
            text += rest[: found.start()] + name
            types.append(operand)
        else:
            raise item.error(f"sizeof takes an element type or a C++ type, and {operand!r} is neither")
        rest = rest[end + 1 :]
    if not types:
        return outer.parse(item), ()
    return Expr(written, names.parse(item.holding(text + rest)).node), tuple(types)


def _closing_bracket(text: str, start: int) -> int | None:
    """Return the index of the `)` that closes the `(` before `start`, if there is one."""
    depth = 1
    for index in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[index], 0)
        if not depth:
            return index
    return None
