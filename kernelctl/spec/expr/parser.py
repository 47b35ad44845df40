"""This module parses expressions: an allowed subset of Python's syntax, checked for names and types."""

import ast
import keyword
import re
import warnings
from collections.abc import Callable, Collection
from functools import reduce

from kernelctl.errors import unknown
from kernelctl.spec.document import DocValue
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import CLUSTERS, Expr, Kind, Node, Value, constant, kind_of
from kernelctl.wording import counted

MAX_CHARACTERS = 2000
MAX_DEPTH = 100  # this limit and the next count `let`s as written out
MAX_NODES = 20_000

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Div: "div",
    ast.Pow: "pow", ast.LShift: "shl", ast.RShift: "shr", ast.BitAnd: "bitand", ast.BitOr: "bitor",
    ast.BitXor: "bitxor", ast.And: "and", ast.Or: "or", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le",
    ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
_ARITY = {"cdiv": 2, "round_up": 2, "abs": 1, "sqrt": 1, "log2": 1, "sizeof": 1, "resident_clusters": 1}
FUNCTIONS = (*_ARITY, "min", "max", "stride", "align")
_CONDITIONS = {"eq", "ne", "lt", "le", "gt", "ge", "not", "and", "or"}
_INTEGER_ONLY = {"floordiv", "mod", "cdiv", "round_up", "shl", "shr", "bitand", "bitor", "bitxor", "resident_clusters"}
_ALWAYS_REAL = {"div", "sqrt", "log2"}
# Quoted text, or a name that is neither called nor a struct's member.
_NAME = re.compile(r"""'[^']*'|"[^"]*"|(?<![\w.])(?P<name>[A-Za-z_]\w*+)(?!\s*\(|\s*=[^=])""")


class _InvalidExpression(Exception):
    """This error is a fault in an expression. `SymbolTable.convert` adds its file and key."""


def stride_variable(tensor: str, axis: int) -> str:
    return f"stride({tensor}, {axis})"


def align_variable(tensor: str) -> str:
    return f"align({tensor})"


class SymbolTable:
    """A `SymbolTable` holds the names that expressions may use at one place in a manifest, and parses them there."""

    def __init__(self, outer: "SymbolTable | None" = None, words: Collection[Value] = ()) -> None:
        self._nodes: dict[str, Node] = dict(outer._nodes) if outer else {}
        self._words: set[str] = set(outer._words) if outer else set(DTYPES)  # what a quoted name may be
        self._words.update(word for word in words if isinstance(word, str))
        self._types: set[str] = set(outer._types) if outer else set()  # the variables that name element types
        self._pending: dict[str, Callable[[], Node]] = {}
        self._resolving: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self._nodes or name in self._pending

    def is_element_type(self, name: str) -> bool:
        """Return whether a name is a variable whose values are all element types."""
        return name in self._types

    def declare(self, name: str, values: Collection[Value] = (0,), variable: str | None = None) -> None:
        """Add a variable, whose type is that of the values."""
        kinds = {kind_of(value) for value in values}
        self._nodes[name] = Node("var", "real" if "real" in kinds else kinds.pop(), value=variable or name)
        self._words.update(value for value in values if isinstance(value, str))
        if all(value in DTYPES for value in values):
            self._types.add(name)

    def define(self, name: str, definition: Callable[[], Node]) -> None:
        """Add a `let`. It is parsed when first used, so `let`s may come in any order."""
        self._pending[name] = definition

    def resolve(self, name: str) -> Node:
        """Return the node of a variable or a `let`."""
        if name in self._resolving:
            raise _InvalidExpression(f"{name} is defined in terms of itself")
        if len(self._resolving) > MAX_DEPTH // 4:
            raise _InvalidExpression(f"`let`s are nested deeper than the limit of {MAX_DEPTH // 4}")
        if name in self._pending:
            self._resolving.append(name)
            body = self._pending.pop(name)()
            self._nodes[self._resolving.pop()] = Node("let", body.kind, (body,), name)
        if name not in self._nodes:
            raise _InvalidExpression(
                unknown("name", name, [n for n in [*self._nodes, *self._pending] if n.isidentifier()])
            )
        return self._nodes[name]

    def parse(self, item: DocValue, *kinds: Kind) -> Expr:
        """Return one expression, which must be of one of `kinds`: by default, an integer or a condition."""
        tree = syntax(item)
        return self.convert(item, tree, *kinds)

    def parse_list(self, item: DocValue) -> tuple[Expr, ...]:
        """Return integer expressions, given as a YAML list or separated by commas."""
        return tuple(self.convert(element, tree) for element, tree in syntax_list(item))

    def convert(self, item: DocValue, tree: ast.expr, *kinds: Kind) -> Expr:
        """Return the expression for a syntax tree that came from `item`."""
        try:
            node = self._node(tree)
            if node.kind not in (kinds or ("int",)):
                hint = " (use // or cdiv to divide integers)" if node.kind == "real" else ""
                raise _InvalidExpression(f"expected {'a number' if 'real' in kinds else 'an integer'} here{hint}")
        except _InvalidExpression as error:
            raise item.error(f"in {_excerpt(item)}: {error}") from None
        except RecursionError:
            raise item.error(f"nested deeper than the limit of {MAX_DEPTH}") from None
        return Expr(ast.unparse(tree), node)

    def _node(self, tree: ast.expr) -> Node:
        match tree:
            case ast.Constant(value=str(word)):
                if word not in self._words:
                    raise _InvalidExpression(unknown("value", word, sorted(self._words)))
                return constant(word)
            case ast.Constant(value=int(number) | float(number)):
                if not abs(number) < 1 << 63:
                    raise _InvalidExpression("a number overflows 64 bits")
                return constant(number + 0)
            case ast.Name(id=name):
                return self.resolve(name)
            case ast.BinOp(op=op) if type(op) in _OPERATORS:
                return _operation(_OPERATORS[type(op)], self._node(tree.left), self._node(tree.right))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as op):
                return _operation("sub" if isinstance(op, ast.USub) else "add", constant(0), self._node(tree.operand))
            case ast.UnaryOp(op=ast.Not()):
                return _operation("not", self._node(tree.operand))
            case ast.BoolOp(op=op, values=values):
                return _chain(_OPERATORS[type(op)], [self._node(value) for value in values])
            case ast.IfExp():
                return _operation("if", self._node(tree.test), self._node(tree.body), self._node(tree.orelse))
            case ast.Compare(left=left, ops=ops, comparators=rights):
                return _chain("and", list(map(self._comparison, [left, *rights], ops, rights)))
            case ast.Call(func=ast.Name(id=function), args=args, keywords=[]):
                return self._call(function, args)
        raise _InvalidExpression(f"{ast.unparse(tree)[:60]} is not allowed in an expression")

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Node:
        if type(op) in _OPERATORS:
            return _operation(_OPERATORS[type(op)], self._node(left), self._node(right))
        if isinstance(op, ast.Is | ast.IsNot) or not (isinstance(right, ast.Tuple | ast.List) and right.elts):
            raise _InvalidExpression("compare with ==, !=, <, <=, >, >=, or `in (a, b)`")
        found = _chain("or", [_operation("eq", self._node(left), self._node(option)) for option in right.elts])
        return found if isinstance(op, ast.In) else _operation("not", found)

    def _call(self, function: str, args: list[ast.expr]) -> Node:
        if function not in FUNCTIONS:
            raise _InvalidExpression(unknown("function", function, FUNCTIONS))
        if function in ("stride", "align"):
            variable = f"{function}({', '.join(map(ast.unparse, args))})"
            if variable not in self._nodes:
                raise _InvalidExpression(
                    unknown("tensor property", variable, [n for n in self._nodes if n.startswith(function)])
                )
            return self._nodes[variable]
        nodes = [self._node(arg) for arg in args]
        if function in ("min", "max") and len(nodes) >= 2:
            return _chain(function, nodes)
        if len(nodes) != _ARITY.get(function):
            wanted = counted(_ARITY[function], "argument") if function in _ARITY else "at least 2 arguments"
            raise _InvalidExpression(f"{function} takes {wanted}")
        if function == "sizeof":
            if nodes[0].value not in (DTYPES if nodes[0].op == "const" else self._types):
                raise _InvalidExpression("sizeof takes an element type, or a value that is always one")
            return Node(function, "int", (nodes[0],))
        if function == "resident_clusters":
            return _operation(function, self.resolve(CLUSTERS), nodes[0])
        return _operation(function, *nodes)


def syntax(item: DocValue) -> ast.expr:
    """Return the Python syntax tree of an expression, with no check of its names or types."""
    if not isinstance(item.value, str | int | float):
        raise item.expected("an expression")
    text = " ".join(str(item.value).split())
    if len(text) > MAX_CHARACTERS:
        raise item.error(f"an expression is longer than the limit of {MAX_CHARACTERS} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, mode="eval").body
    except SyntaxError as error:
        raise item.error(f"in {_excerpt(item)}: {error.msg}") from None
    except (RecursionError, MemoryError, ValueError):
        raise item.error(f"in {_excerpt(item)}: cannot be parsed") from None


def syntax_list(item: DocValue) -> list[tuple[DocValue, ast.expr]]:
    """Return the syntax trees of a YAML list or of comma-separated text, each with its place."""
    pieces = item.elements()
    for piece in pieces:
        if not isinstance(piece.value, str | int | float):
            raise piece.expected("an expression")
    # YAML cuts `[cdiv(m, 8), 1]` at every comma, so such pieces are joined again before they are parsed.
    if any(str(piece.value).count("(") != str(piece.value).count(")") for piece in pieces):
        pieces = [item.holding(", ".join(str(piece.value) for piece in pieces))]
    trees = [(piece, syntax(piece)) for piece in pieces]
    return [(piece, each) for piece, tree in trees for each in (tree.elts if isinstance(tree, ast.Tuple) else [tree])]


def names_in(item: DocValue) -> list[str]:
    """Return the names of the values that an expression, or a list of them, mentions."""
    return [
        name for each in item.elements() if isinstance(each.value, str) for name in _NAME.findall(each.value) if name
    ]


def replace_names(item: DocValue, text_of: Callable[[str], str]) -> DocValue:
    """Return an expression in which the name of each value is replaced by `text_of(name)`."""

    def replacement(found: re.Match[str]) -> str:
        return text_of(found[0]) if found["name"] and not keyword.iskeyword(found[0]) else found[0]

    return item.holding(_NAME.sub(replacement, str(item.value)))


def _excerpt(item: DocValue) -> str:
    text = " ".join(str(item.value).split())
    return f"`{text if len(text) <= 80 else text[:77] + '...'}`"


def _chain(op: str, nodes: list[Node]) -> Node:
    return reduce(lambda a, b: _operation(op, a, b), nodes)


def _operation(op: str, *args: Node) -> Node:
    kinds = {arg.kind for arg in (args[1:] if op == "if" else args)}
    if (op == "if" and args[0].kind == "name") or (
        "name" in kinds and (op not in ("eq", "ne", "if") or len(kinds) > 1)
    ):
        raise _InvalidExpression("a name can only be compared with another name, as in dtype == 'f16'")
    if ("real" in kinds and op in _INTEGER_ONLY) or (op == "pow" and args[1].kind == "real"):
        raise _InvalidExpression("that operation takes integers")
    real = "real" in kinds or op in _ALWAYS_REAL
    kind: Kind = "int" if op in _CONDITIONS else "real" if real else kinds.pop()
    node = Node(op, kind, args)
    if node.depth > MAX_DEPTH:
        raise _InvalidExpression(f"nested deeper than the limit of {MAX_DEPTH}")
    if node.size > MAX_NODES:
        raise _InvalidExpression(f"larger than the limit of {MAX_NODES:,} operations")
    return node
