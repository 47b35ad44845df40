"""Names, strings and expressions as C++. Text from a manifest reaches a header only through here."""

import re
from collections.abc import Iterable, Mapping

from kernelctl.errors import InputError
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import Expr, Node, Value
from kernelctl.spec.target import targets

# C++20's keywords, and the lower-case macros of common headers.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum errno explicit export extern false float for friend goto if inline
    int linux long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires return short signed sizeof static static_assert static_cast std stderr stdin stdout struct
    switch template this thread_local throw true try typedef typeid typename union unix unset unsigned using virtual
    void volatile wchar_t while xor xor_eq NULL EOF""".split()  # noqa: SIM905
)
_INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&&", "or": "||"}
_INFIX |= {"bitand": "&", "bitor": "|", "bitxor": "^"}
_REAL_INFIX = {"add": "+", "sub": "-", "mul": "*"}
_ESCAPES = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in range(256)]


def identifier(name: str) -> str:
    word = re.sub(r"\W+", "_", name, flags=re.ASCII)
    return f"{word}_" if word in _RESERVED else word


def check_distinct(names: Iterable[str], where: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(f"{where}: two things would both be named {name} in C++; rename one")
        seen.add(name)


def literal(text: str | bytes) -> str:
    return '"' + "".join([_ESCAPES[byte] for byte in (text.encode() if isinstance(text, str) else text)]) + '"'


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(str(item).lower() if isinstance(item, bool) else str(item) for item in items) + "}"


class StringTable:
    """Names are numbers in C++. Element types come first, so that their numbers index the table of types."""

    def __init__(self) -> None:
        self.numbers = {word: number for number, word in enumerate([*DTYPES, *targets()])}

    def __call__(self, value: Value) -> int | float:
        return self.numbers.setdefault(value, len(self.numbers)) if isinstance(value, str) else value


class CppExprWriter:
    """Expressions for one C++ function, in which `s` is the Scope. `let`s become lambdas, so they stay lazy."""

    def __init__(self, variables: Mapping[str, str], words: StringTable) -> None:
        self._variables, self._words = variables, words
        self.lets: dict[str, str] = {}

    def __call__(self, expr: Expr) -> str:
        return self._text(expr.node)

    def all(self, exprs: Iterable[Expr]) -> str:
        return braces(map(self, exprs))

    def _text(self, node: Node) -> str:
        c_type = "double" if node.kind == "real" else "Int"
        if node.op == "const":
            return repr(self._words(node.value))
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
