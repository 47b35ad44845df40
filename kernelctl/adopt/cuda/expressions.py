"""This module translates C++ integer expressions into the manifest's language."""

import ast
import operator
import re
from collections.abc import Callable

from kernelctl.adopt.cuda.signature import DTYPES
from kernelctl.adopt.cuda.tokens import Tokens, closing, integer, split, text_of

_LEVELS: list[dict[str, ast.AST]] = [
    {"||": ast.Or(), "or": ast.Or()},
    {"&&": ast.And(), "and": ast.And()},
    {"|": ast.BitOr()},
    {"^": ast.BitXor()},
    {"&": ast.BitAnd()},
    {"==": ast.Eq(), "!=": ast.NotEq()},
    {"<": ast.Lt(), "<=": ast.LtE(), ">": ast.Gt(), ">=": ast.GtE()},
    {"<<": ast.LShift(), ">>": ast.RShift()},
    {"+": ast.Add(), "-": ast.Sub()},
    {"*": ast.Mult(), "/": ast.FloorDiv(), "%": ast.Mod()},
]
_BINARY = {token: (level, op) for level, row in enumerate(_LEVELS) for token, op in row.items()}
_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv, "<<": operator.lshift}
_CEILING_DIVISION = re.compile(r"c(eil)?_?div|div_?(ceil|up|round_?up)|i?div_?up", re.IGNORECASE)
_INTEGER_TYPES = {spelling for spelling, dtype in DTYPES.items() if dtype[0] in "iu"}


class Untranslatable(Exception):
    """An `Untranslatable` says that an expression is more than integer arithmetic on known names."""


def translate(tokens: Tokens, resolve: Callable[[str], ast.expr]) -> ast.expr:
    """Return an expression as a Python tree. `resolve` gives the value of a name, a `name.x` or a `sizeof(TYPE)`."""
    parser = _Parser(tokens, resolve)
    tree = parser.expression()
    if parser.index != len(tokens):
        raise Untranslatable
    return tree


def constant(tree: ast.expr) -> int | None:
    """Return the value of a tree that is one integer, or else None."""
    return tree.value if isinstance(tree, ast.Constant) and isinstance(tree.value, int) else None


def without_casts(tokens: Tokens) -> Tokens:
    """Return an expression without the brackets and the casts to integer types that are around all of it."""
    while start := next((at + 1 for at, word in enumerate(tokens) if word in ("(", "{")), 0):
        head, end = list(tokens[: start - 1]), closing(tokens, start - 1)
        head = head[2:-1] if head[:2] == ["static_cast", "<"] else head
        if end == len(tokens) - 1 and (not head or _is_integer_type(head)):
            tokens = tokens[start:end]
        elif not head and _is_integer_type(tokens[start:end]) and set(tokens[end + 2 :: 2]) <= {"."}:
            tokens = tokens[end + 1 :]
        else:
            break
    return tokens


def _is_integer_type(tokens: Tokens) -> bool:
    return text_of(tokens).removeprefix("std::") in _INTEGER_TYPES


class _Parser:
    def __init__(self, tokens: Tokens, resolve: Callable[[str], ast.expr]) -> None:
        self._tokens, self._resolve, self.index = tokens, resolve, 0

    def expression(self) -> ast.expr:
        test = self._binary(0)
        if not self._take("?"):
            return test
        chosen = self.expression()
        if not self._take(":"):
            raise Untranslatable
        return ast.IfExp(test, chosen, self.expression())

    def _peek(self) -> str:
        return self._tokens[self.index] if self.index < len(self._tokens) else ""

    def _take(self, token: str) -> bool:
        self.index += (found := self._peek() == token)
        return found

    def _bracketed(self) -> Tokens:
        start, self.index = self.index, closing(self._tokens, self.index) + 1
        return self._tokens[start + 1 : self.index - 1]

    def _binary(self, lowest: int) -> ast.expr:
        left = self._operand()
        while (token := self._peek()) in _BINARY and (level := _BINARY[token][0]) >= lowest:
            self.index += 1
            left = _combine(token, left, self._binary(level + 1))
        return left

    def _operand(self) -> ast.expr:
        if self._take("!"):
            return ast.UnaryOp(ast.Not(), self._operand())
        if self._take("-"):
            value = constant(negated := self._operand())
            return ast.UnaryOp(ast.USub(), negated) if value is None else ast.Constant(-value)
        if self._peek() == "(":
            inside = self._bracketed()
            return self._operand() if text_of(inside) in _INTEGER_TYPES else translate(inside, self._resolve)
        name, self.index = self._peek(), self.index + 1
        if (value := integer({"true": "1", "false": "0"}.get(name, name))) is not None:
            return ast.Constant(value)
        while self._peek() in ("::", "."):
            name = f"{name}." * (self._peek() == ".") + "".join(self._tokens[self.index + 1 : self.index + 2])
            self.index += 2
        if not name.replace(".", "").isidentifier():
            raise Untranslatable
        if name in ("static_cast", "min", "max") and self._peek() == "<":
            target = text_of(self._bracketed())
            name = target if name == "static_cast" else name
        if self._peek() != "(":
            return self._resolve(name)
        if name == "sizeof":
            return self._resolve(f"sizeof({text_of(self._bracketed())})")
        function = "cdiv" if _CEILING_DIVISION.fullmatch(name) else name.lower()
        items = split(self._bracketed())
        if name in _INTEGER_TYPES and len(items) == 1:
            return translate(items[0], self._resolve)
        if function not in ("cdiv", "min", "max") or len(items) != 2:
            raise Untranslatable
        return ast.Call(ast.Name(function), [translate(item, self._resolve) for item in items], [])


def _combine(token: str, left: ast.expr, right: ast.expr) -> ast.expr:
    """Return the tree of a binary operator. Constants are folded, and `(a + b - 1) / b` becomes `cdiv(a, b)`."""
    op, a, b = _BINARY[token][1], constant(left), constant(right)
    if isinstance(op, ast.boolop):
        return ast.BoolOp(op, [left, right])
    if isinstance(op, ast.cmpop):
        return ast.Compare(left, [op], [right])
    assert isinstance(op, ast.operator)
    if a is not None and b is not None and token in _FOLDED and a >= 0 and 0 < b < (63 if token == "<<" else 1 << 63):
        return ast.Constant(_FOLDED[token](a, b))
    match token, left:
        case "/", ast.BinOp(ast.BinOp(size, ast.Add(), step), ast.Sub(), ast.Constant(1)) if ast.dump(step) == ast.dump(
            right
        ):
            return ast.Call(ast.Name("cdiv"), [size, right], [])
        case "/", ast.BinOp(size, ast.Add(), ast.Constant(int(less))) if less + 1 == b:
            return ast.Call(ast.Name("cdiv"), [size, right], [])
    return ast.BinOp(left, op, right)
