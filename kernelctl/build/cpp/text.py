"""This module writes strings, comments and expressions as C++, so that a manifest's text never becomes code."""

import re
from collections.abc import Iterable, Mapping

from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import Expr, Node, Value
from kernelctl.spec.target import targets

# The element types and scalar types that standard C++ has.
C_TYPES = {"f32": "float", "f64": "double", "bool": "bool"} | {
    f"{sign[0]}{bits}": f"std::{sign}{bits}_t" for sign in ("int", "uint") for bits in (8, 16, 32, 64)
}
_INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&&", "or": "||"}
_INFIX |= {"bitand": "&", "bitor": "|", "bitxor": "^"}
_REAL_INFIX = {"add": "+", "sub": "-", "mul": "*"}
_ESCAPES = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in range(256)]


def comment(text: str) -> str:
    """Return the text as a comment that ends with its line."""
    return "// " + re.sub(r"([^!-~]|\\|\?\?)+", " ", text).strip()


def literal(text: str | bytes) -> str:
    """Return the text as a string literal."""
    return '"' + "".join([_ESCAPES[byte] for byte in (text.encode() if isinstance(text, str) else text)]) + '"'


def braces(items: Iterable[object]) -> str:
    """Return the items as a braced initialiser."""
    return "{" + ", ".join(str(item).lower() if isinstance(item, bool) else str(item) for item in items) + "}"


class StringTable:
    """A `StringTable` numbers the names that expressions use. Element types come first, to index `element_types`."""

    def __init__(self) -> None:
        self.numbers = {word: number for number, word in enumerate([*DTYPES, *targets()])}

    def __call__(self, value: Value) -> int | float:
        return self.numbers.setdefault(value, len(self.numbers)) if isinstance(value, str) else value


class CppExprWriter:
    """A `CppExprWriter` translates the expressions of one C++ function, in which `s` is the Scope.

    Each `let` that they use is collected in `lets` as a lambda, so that it is evaluated only when it is needed.
    """

    def __init__(self, variables: Mapping[str, str], strings: StringTable) -> None:
        self._variables, self._strings = variables, strings
        self.lets: dict[str, str] = {}

    def __call__(self, expr: Expr) -> str:
        return self._text(expr.node)

    def all(self, exprs: Iterable[Expr]) -> str:
        return braces(map(self, exprs))

    def _text(self, node: Node) -> str:
        c_type = "double" if node.kind == "real" else "Int"
        if node.op == "const":
            return repr(self._strings(node.value))
        if node.op == "var":
            return self._variables[node.value]
        if node.op == "let":
            if node.value not in self.lets:
                body = self._text(node.args[0])
                self.lets[node.value] = f"const auto let_{node.value} = [&]() -> {c_type} {{ return {body}; }};"
            return f"let_{node.value}()"
        if node.op == "resident_clusters":
            return f"s.gpu.resident_clusters({self._text(node.args[1])})"
        args = [self._text(arg) for arg in node.args]
        if node.op in ("and", "or"):
            args = [f"bool({arg})" for arg in args]
        if node.op in _INFIX:
            return f"Int({f' {_INFIX[node.op]} '.join(args)})"
        if node.kind == "real" and node.op in _REAL_INFIX:
            return f"(double({args[0]}) {_REAL_INFIX[node.op]} double({args[1]}))"
        match node.op:
            case "not":
                return f"Int(!{args[0]})"
            case "if":
                return f"({args[0]} ? {c_type}({args[1]}) : {c_type}({args[2]}))"
            case "sizeof":
                return f"element_types[{args[0]}].size"
            case "min" | "max":
                return f"std::{node.op}<{c_type}>({args[0]}, {args[1]})"
            case "abs" if node.kind == "real":
                return f"std::fabs({args[0]})"
            case "pow" if node.kind == "real":
                return f"s.real_pow({args[0]}, {args[1]})"
        return f"s.{node.op}({', '.join(args)})"
