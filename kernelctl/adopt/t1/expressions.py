"""This module translates T1's Python expressions into the manifest's language. It executes none of them."""

import ast
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import MAX_NODES, SymbolTable, syntax
from kernelctl.spec.expr.tree import Scope, Undefined, Value

MAX_VALUES = 10_000  # of one parameter

_ONE = ast.Constant(1)
_TRUTHS = {"true": 1, "false": 0}


def read_list(item: DocValue) -> list[Value]:
    """Return a parameter's values, from literals, a `range`, a comprehension with one `for`, or a sum of these."""
    if isinstance(item.value, list):
        return _listed(item, ast.List([ast.Constant(value) for value in item.value]))
    tree = syntax(item)
    return _listed(item, ast.List([tree]) if isinstance(tree, ast.Constant) else tree)


def _listed(item: DocValue, tree: ast.expr) -> list[Value]:
    values: Sequence[Value]
    match tree:
        case ast.List(elts=elements) | ast.Tuple(elts=elements) | ast.Set(elts=elements):
            values = [_value(item, element, {}) for element in elements[: MAX_VALUES + 1]]
        case ast.Call(func=ast.Name(id="list" | "tuple"), args=[inner], keywords=[]):
            values = _listed(item, inner)
        case ast.Call(func=ast.Name(id="range"), args=[_] | [_, _] | [_, _, _] as args, keywords=[]):
            bounds = [_value(item, arg, {}) for arg in args]
            if not all(isinstance(bound, int) for bound in bounds) or bounds[2:] == [0]:
                raise item.error("range takes integers, and a step that is not 0")
            values = range(*map(int, bounds))[: MAX_VALUES + 1]
        case ast.BinOp(op=ast.Add()):
            values = _listed(item, tree.left) + _listed(item, tree.right)
        case ast.ListComp(generators=[ast.comprehension(target=ast.Name(id=name)) as loop]):
            scopes = [{name: value} for value in _listed(item, loop.iter)]
            values = [_value(item, tree.elt, s) for s in scopes if all(_value(item, test, s) for test in loop.ifs)]
        case _:
            raise item.error(
                f"`{ast.unparse(tree)[:60]}` is not allowed here; use a list, range(...), [... for i in ...], or a sum"
            )
    if len(values) > MAX_VALUES:
        raise item.error(f"more than the limit of {MAX_VALUES:,} values")
    return list(values)


def _value(item: DocValue, tree: ast.expr, scope: Scope) -> Value:
    """Return the value of one element of such a list."""
    match tree:
        case ast.Constant(value=str(word)):
            return word
        case ast.Name(id=name) if name in scope or name in _TRUTHS:
            value: Value = (_TRUTHS | scope)[name]
            return value
    names = SymbolTable()
    for name, value in scope.items():
        names.declare(name, [value])
    try:
        value = names.convert(item, tree, "int", "real")(dict(scope))
    except Undefined as error:
        raise item.error(str(error)) from None
    return int(value) if isinstance(value, bool) else value


class _Ratio(NamedTuple):
    """A `_Ratio` is an exact fraction. Python's `/` gives a real number, which `%` and sizes cannot take."""

    above: ast.expr
    below: ast.expr = _ONE

    def divided(self, op: ast.operator) -> ast.expr:
        """Return the expression that divides the numerator by the denominator with this operator."""
        return self.above if self.below is _ONE else ast.BinOp(self.above, op, self.below)


class ExpressionTranslator:
    """An `ExpressionTranslator` rewrites the expressions of one T1 file."""

    def __init__(
        self, params: Mapping[str, Sequence[Value]], spelled: Mapping[str, str], problem_size: Sequence[str]
    ) -> None:
        """Set the names in scope. `spelled` has each parameter's name in the manifest, `problem_size` each extent's."""
        self._params, self._spelled, self._problem_size = params, spelled, problem_size
        self._outside, self._inside = SymbolTable(), SymbolTable()
        for key in problem_size:
            self._outside.declare(key)
            self._inside.declare(key)
        for name, values in params.items():
            self._inside.declare(spelled[name], values)

    def condition(self, item: DocValue) -> str:
        """Return a condition as a rule for `require`."""
        return self._text(item, "condition")

    def extent(self, item: DocValue) -> str:
        """Return an expression that gives an integer for each config. A fraction is rounded down."""
        return self._text(item, "extent")

    def size(self, item: DocValue) -> str:
        """Return an expression that gives one integer for all configs. A parameter stands for its list of values."""
        return self._text(item, "size")

    def _text(self, item: DocValue, use: str) -> str:
        self._item, self._is_size, self._nodes = item, use == "size", 0
        try:
            tree = syntax(item)
            tree = self._truth(tree) if use == "condition" else self._ratio(tree).divided(ast.FloorDiv())
        except RecursionError:
            raise item.error("nested too deeply") from None
        return (self._outside if self._is_size else self._inside).convert(item, tree).text

    def _truth(self, tree: ast.expr) -> ast.expr:
        """Translate a condition. Only its truth counts, so `and` and `or` need not give one of their operands."""
        if isinstance(tree, ast.BoolOp):
            return ast.BoolOp(tree.op, [self._truth(value) for value in tree.values])
        return self._ratio(tree).above

    def _plain(self, tree: ast.expr) -> ast.expr:
        """Translate an expression, with true division for any fraction."""
        return self._ratio(tree).divided(ast.Div())

    def _ratio(self, tree: ast.expr) -> _Ratio:
        """Translate an expression into a fraction, within a limit on its size."""
        ratio = self._translate(tree)
        # Translating repeats operands, so a short expression can grow a great deal.
        self._nodes += sum(1 for part in ratio for _ in ast.walk(part))
        if self._nodes > 10 * MAX_NODES:
            raise self._item.error("the expression is too large")
        return ratio

    def _translate(self, tree: ast.expr) -> _Ratio:
        match tree:
            case ast.Name(id=name) if name in self._params:
                if self._is_size and len(self._params[name]) > 1:
                    raise self._item.error(f"a size is the same for every config; write max({name}) in place of {name}")
                return _Ratio(ast.Constant(self._params[name][0]) if self._is_size else ast.Name(self._spelled[name]))
            case ast.Subscript(value=ast.Name(id="ProblemSize"), slice=ast.Constant(value=int(index))):
                if index >= len(self._problem_size):
                    raise self._item.error(f"there is no ProblemSize[{index}]")
                return _Ratio(ast.Name(self._problem_size[index]))
            case ast.Name(id="ProblemSize") if len(self._problem_size) == 1:
                return _Ratio(ast.Name(self._problem_size[0]))
            case ast.Subscript(value=ast.Name(id=name)) if self._is_size and name in self._params:
                with suppress(IndexError, InputError, ValueError):
                    return _Ratio(ast.Constant(self._params[name][int(_value(self._item, tree.slice, {}))]))
            case ast.Call(func=ast.Name(id="max" | "min" | "len" as function), args=[ast.Name(id=name)]) if (
                self._is_size and name in self._params
            ):
                values = self._params[name]
                return _Ratio(
                    ast.Constant(len(values) if function == "len" else (max if function == "max" else min)(values))
                )
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(ast.Name(id="math" | "np"), function), keywords=[]
            ):
                return self._call(function, tree.args)
            case ast.BinOp():
                return _arithmetic(tree.op, self._ratio(tree.left), self._ratio(tree.right))
            case ast.UnaryOp(op=ast.Not()):
                return _Ratio(ast.UnaryOp(tree.op, self._truth(tree.operand)))
            case ast.UnaryOp():
                above, below = self._ratio(tree.operand)
                return _Ratio(ast.UnaryOp(tree.op, above), below)
            case ast.BoolOp(op=op, values=[head, *others]):
                first, rest = self._plain(head), self._plain(ast.BoolOp(op, others) if others[1:] else others[0])
                return _Ratio(
                    ast.IfExp(first, first, rest) if isinstance(op, ast.Or) else ast.IfExp(first, rest, first)
                )
            case ast.IfExp():
                return _Ratio(ast.IfExp(self._truth(tree.test), self._plain(tree.body), self._plain(tree.orelse)))
            case ast.Compare():
                return _Ratio(ast.Compare(self._plain(tree.left), tree.ops, list(map(self._plain, tree.comparators))))
            case ast.List() | ast.Tuple() | ast.Set():
                return _Ratio(ast.Tuple(list(map(self._plain, tree.elts))))
        return _Ratio(tree)

    def _call(self, function: str, args: list[ast.expr]) -> _Ratio:
        if function == "range":
            return _Ratio(
                ast.Tuple([ast.Constant(v) for v in _listed(self._item, ast.Call(ast.Name(function), args, []))])
            )
        if function in ("int", "floor", "ceil") and len(args) == 1:
            ratio = self._ratio(args[0])
            return _Ratio(
                ast.Call(ast.Name("cdiv"), [*ratio], []) if function == "ceil" else ratio.divided(ast.FloorDiv())
            )
        return _Ratio(ast.Call(ast.Name(function), list(map(self._plain, args)), []))


def _times(a: ast.expr, b: ast.expr) -> ast.expr:
    return b if a is _ONE else a if b is _ONE else ast.BinOp(a, ast.Mult(), b)


def _arithmetic(op: ast.operator, a: _Ratio, b: _Ratio) -> _Ratio:
    """Return the result of a binary operator on two fractions."""
    left, right, below = _times(a.above, b.below), _times(b.above, a.below), _times(a.below, b.below)
    match op:
        case ast.Add() | ast.Sub() | ast.Mod():
            return _Ratio(ast.BinOp(left, op, right), below)
        case ast.Mult():
            return _Ratio(_times(a.above, b.above), below)
        case ast.Div():
            return _Ratio(left, right)
        case ast.FloorDiv():
            return _Ratio(ast.BinOp(left, op, right))
    return _Ratio(ast.BinOp(a.divided(ast.Div()), op, b.divided(ast.Div())))
