"""This module defines expression trees, and evaluates them.

Integers are 64-bit and signed. Overflow, division by zero and the like make an expression `Undefined`, here and in
the generated C++ alike.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from kernelctl import files
from kernelctl.spec.dtypes import DTYPES

Value = int | float | str
Kind = Literal["int", "real", "name"]
Scope = dict[str, Any]  # the variables' values; evaluation adds the values of the `let`s that it meets
Evaluator = Callable[[Scope], Any]

CLUSTERS = "resident_clusters()"  # the variable behind resident_clusters(size): the counts for sizes 1, 2, ...
TARGET = "target()"  # the variable behind `target`


class Undefined(ArithmeticError):
    """This error means that an expression has no value for these inputs."""


def _checked(value: Any) -> Any:
    if -(1 << 63) <= value < 1 << 63 or type(value) is float:
        return value
    raise OverflowError("overflows 64 bits")


def _exponent(value: Any) -> Any:
    if 0 <= value < 64:
        return value
    raise OverflowError("has an exponent or shift outside 0..63")


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: _checked(a + b),
    "sub": lambda a, b: _checked(a - b),
    "mul": lambda a, b: _checked(a * b),
    "floordiv": lambda a, b: _checked(a // b),
    "mod": operator.mod,
    "pow": lambda a, b: _checked(a ** _exponent(b)),
    "shl": lambda a, b: _checked(a << _exponent(b)),
    "shr": lambda a, b: a >> _exponent(b),
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "not": operator.not_,
    "min": min,
    "max": max,
    "abs": lambda a: _checked(abs(a)),
    "cdiv": lambda a, b: _checked(cdiv(a, b)),
    "round_up": lambda a, b: _checked(round_up(a, b)),
    "sizeof": lambda name: DTYPES[name].size,
    "resident_clusters": lambda counts, size: counts[size - 1] if 1 <= size <= len(counts) else 0,
    "div": operator.truediv,
    "sqrt": math.sqrt,
    "log2": math.log2,
}


@dataclass(frozen=True)
class Node:
    """A `Node` is an operation with its arguments, or a leaf.

    A `const` holds a value, and a `var` a name. A `let` holds a name, and has its definition as its only argument.
    """

    op: str
    kind: Kind
    args: tuple["Node", ...] = ()
    value: Any = None

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset([self.value] if self.op == "var" else []).union(*(arg.variables for arg in self.args))

    @cached_property
    def size(self) -> int:
        """Return the number of nodes with every `let` written out."""
        return 1 + sum(arg.size for arg in self.args)

    @cached_property
    def depth(self) -> int:
        return 1 + max((arg.depth for arg in self.args), default=0)

    @cached_property
    def digest(self) -> str:
        """Return a hash of what the expression computes, whatever its `let`s are called. Stored files have these."""
        args = [arg.digest for arg in self.args]
        return args[0] if self.op == "let" else files.digest(repr([self.op, self.value, args]))[:16]

    @cached_property
    def evaluate(self) -> Evaluator:
        return _evaluator(self.op, self.value, [arg.evaluate for arg in self.args])

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.kind, self.args, self.value)

    def given(self, known: Mapping[str, Any]) -> "Node":
        """Return the condition that is left once some variables are known. Only its truth is kept, not its value."""
        if self.op == "let":
            return self.args[0].given(known)
        if self.variables <= known.keys():
            try:
                return constant(self.evaluate(dict(known)))
            except (ArithmeticError, ValueError):
                return self
        args = tuple(arg.given(known) for arg in self.args)
        if args and args[0].op == "const":
            if self.op == "if":
                return args[1] if args[0].value else args[2]
            if self.op in ("and", "or") and bool(args[0].value) == (self.op == "or"):
                return constant(self.op == "or")
        left = Node(self.op, self.kind, args, self.value)
        return left if left.variables else left.given(known)  # an `if` may have dropped the last unknown


def constant(value: Value) -> Node:
    return Node("const", kind_of(value), value=value)


def kind_of(value: Value) -> Kind:
    return "name" if isinstance(value, str) else "real" if isinstance(value, float) else "int"


def _evaluator(op: str, value: Any, args: Sequence[Evaluator]) -> Evaluator:
    match op, args:
        case "const", _:
            return lambda scope: value
        case "var", _:
            return operator.itemgetter(value)
        case "let", [body]:
            return lambda scope: scope[value] if value in scope else scope.setdefault(value, body(scope))
        case "and", [a, b]:
            return lambda scope: bool(a(scope) and b(scope))
        case "or", [a, b]:
            return lambda scope: bool(a(scope) or b(scope))
        case "if", [test, a, b]:
            return lambda scope: a(scope) if test(scope) else b(scope)
        case _, [a]:
            unary = OPERATIONS[op]
            return lambda scope: unary(a(scope))
        case _:
            binary, (a, b) = OPERATIONS[op], args
            return lambda scope: binary(a(scope), b(scope))


@dataclass(frozen=True)
class Expr:
    """An `Expr` is a tree with the text that it came from. Calling it evaluates it, or raises `Undefined`."""

    text: str
    node: Node

    def __call__(self, scope: Scope) -> Any:
        try:
            return self.node.evaluate(scope)
        except ZeroDivisionError:
            raise Undefined(f"{self.text} divides by zero") from None
        except OverflowError as error:
            raise Undefined(f"{self.text} {error}") from None
        except ValueError:
            raise Undefined(f"{self.text} is outside its function's domain") from None


def nodes_of(exprs: Iterable[Expr]) -> Iterator[Node]:
    """Yield each node of the expressions once."""
    seen, pending = set(), [expr.node for expr in exprs]
    while pending:
        if id(node := pending.pop()) not in seen:
            seen.add(id(node))
            pending += node.args
            yield node


def integers(exprs: Sequence[Expr], scope: Scope) -> tuple[int, ...]:
    """Return the values of several integer expressions."""
    return tuple([int(expr(scope)) for expr in exprs])
