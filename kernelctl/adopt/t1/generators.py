"""This module translates a T1 `Generator`, a Python expression of the index `i`, into NumPy. It does not execute it."""

import ast

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import syntax

_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_OF_ONE = {name: name for name in ("abs", "sqrt", "exp", "log", "sin", "cos", "tan", "floor", "ceil")}
_FUNCTIONS = {
    1: _OF_ONE | {"int": "trunc", "float": "float64"},
    2: {"min": "minimum", "max": "maximum", "pow": "power"},
}


def numpy_expression(item: DocValue) -> str | None:
    """Return NumPy code that gives all elements from the indices `i`, or None unless it is plain arithmetic."""
    try:
        return ast.unparse(_translate(syntax(item)))
    except (InputError, ValueError, OverflowError, RecursionError):
        return None


def _translate(tree: ast.expr) -> ast.expr:
    """Return a new tree, made only of numbers, `i`, operators and NumPy's functions."""
    match tree:
        case ast.Name(id="i"):
            return tree
        case ast.Constant(value=int() | float() as number):
            return ast.Constant(float(number))
        case ast.BinOp(left, op, right) if isinstance(op, _ARITHMETIC):
            return ast.BinOp(_translate(left), op, _translate(right))
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return ast.UnaryOp(sign, _translate(operand))
        case ast.Compare(left, [comparison], [right]) if isinstance(comparison, _COMPARISONS):
            return _numpy("float64", ast.Compare(_translate(left), [comparison], [_translate(right)]))
        case ast.IfExp(test, body, otherwise):
            return _numpy("where", *map(_translate, (test, body, otherwise)))
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("math" | "np"), name), args, []):
            if function := _FUNCTIONS.get(len(args), {}).get(name):
                return _numpy(function, *map(_translate, args))
    raise ValueError(ast.dump(tree))


def _numpy(function: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name("np"), function), [*args], [])
