"""This module evaluates expressions for many configs at once, quickly enough to do so for each new shape.

The expressions become a flat list of operations on doubles, with each repeated part computed once, and each part that
depends only on the config computed in advance. build/cpp/fitted.h runs the same list, and so gets the same bits.
Nothing is ever `Undefined` here: a division by zero gives an infinity or a NaN. A plan has the last word on legality.
"""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from operator import and_, or_, xor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelctl.spec.expr.tree import CLUSTERS, Node, Scope, Value
from kernelctl.spec.expr.vector_eval import evaluate
from kernelctl.spec.target import MAX_CLUSTER

MAX_BITS = float(1 << 62)  # bitwise operations take their operands as integers up to this


def _bitwise(operation: np.ufunc) -> Callable[[Any, Any, Any], None]:
    def whole(value: Any) -> Any:
        return np.fmax(np.fmin(value, MAX_BITS), -MAX_BITS).astype(np.int64)

    return lambda a, b, out: np.copyto(out, operation(whole(a), whole(b)))


def _bitwise_once(operation: Callable[[int, int], int]) -> Callable[[Any, Any, Any], None]:
    """Return the operation for operands that are the same for every config, which Python does sooner than NumPy."""

    def whole(row: Any) -> int:
        return int(max(-MAX_BITS, min(MAX_BITS, row.item(0))))

    return lambda a, b, out: out.fill(operation(whole(a), whole(b)))


def _clusters(counts: Any, size: Any, out: Any) -> None:
    counts.take(np.fmax(np.fmin(size, MAX_CLUSTER + 1), 0).astype(np.intp), out=out)


def _where(condition: Any, a: Any, b: Any, out: Any) -> None:
    np.copyto(out, b)
    np.putmask(out, condition, a)


# These are in the order of `Op` in fitted.h. Each function's last argument is its output.
OPERATIONS: dict[str, Any] = {
    "constant": None,
    "column": None,
    "input": None,
    "clusters": _clusters,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floor": np.floor,
    "ceil": np.ceil,
    "min": lambda a, b, out: np.minimum(a, b, out=out),
    "max": lambda a, b, out: np.maximum(a, b, out=out),
    "sqrt": np.sqrt,
    "log2": np.log2,
    "pow": np.power,
    "bitand": _bitwise(np.bitwise_and),
    "bitor": _bitwise(np.bitwise_or),
    "bitxor": _bitwise(np.bitwise_xor),
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "if": _where,
}
_ONCE: dict[str, Any] = {"bitand": _bitwise_once(and_), "bitor": _bitwise_once(or_), "bitxor": _bitwise_once(xor)}
_IDENTITIES = {"mul": 1.0, "and": 1.0, "or": 0.0}  # the operand that leaves the other as it is
_GIVES_BOOL = {"eq", "lt", "le", "and", "or", "not"}
_TAKES_BOOL = {"and", "or", "not"}


class Instruction(NamedTuple):
    """An `Instruction` computes one value. Its arguments are the indices of earlier instructions."""

    op: str
    args: tuple[int, ...] = ()
    value: Any = None  # a constant's number, a column's numbers, or an input's name
    per_config: bool = False


class Program:
    """A `Program` computes expressions of a problem's sizes and the GPU, for each of some configs of one variant."""

    def __init__(self, constants: Mapping[str, Any], columns: Mapping[str, Sequence[Value]]) -> None:
        """`constants` and `columns` have the variables that are known now: for all the configs, and for each."""
        self.instructions: list[Instruction] = []
        self._known: Scope = {name: np.asarray(value) for name, value in {**constants, **columns}.items()}
        self._variables = frozenset(self._known)
        self._indices: dict[Instruction, int] = {}
        self._compiled: dict[int, tuple[Node, int]] = {}
        self._names: dict[str, int] = {}
        self._count = max(map(len, columns.values()), default=1)
        self._lock = threading.Lock()

    def add(self, node: Node) -> int:
        """Add an expression, and return the index of its value, which is a number even if it is a condition."""
        return self._number(self._compile(node))

    def run(self, scope: Scope, outputs: Sequence[int] | NDArray[np.intp]) -> NDArray[np.float64]:
        """Return a row for each output, with its value for each config. No expression may be added afterwards."""
        values, counts, inputs, calls = self._bound
        with self._lock, np.errstate(all="ignore"):
            counts[1 : MAX_CLUSTER + 1] = (*scope.get(CLUSTERS, ()), *[0] * MAX_CLUSTER)[:MAX_CLUSTER]
            for row, name in inputs:
                row.fill(scope[name])
            for call in calls:
                call()
            return values.take(outputs, axis=0)

    @cached_property
    def _bound(self) -> tuple[NDArray[np.float64], NDArray[np.float64], list[tuple[Any, str]], list[Callable[[], Any]]]:
        """Return the values, the GPU's cluster counts, the inputs' rows, and a call for each operation.

        The calls' arrays are allocated once, and are all of one shape, since NumPy's overhead is most of the time.
        """
        values, counts = np.zeros((len(self.instructions), self._count)), np.zeros(MAX_CLUSTER + 2)
        rows: list[Any] = []
        inputs, calls = [], list[Callable[[], Any]]()
        for row, (op, args, value, per_config) in zip(values, self.instructions, strict=True):
            rows.append(counts if value == CLUSTERS else np.zeros(self._count, bool) if op in _GIVES_BOOL else row)
            if args:
                function = OPERATIONS[op] if per_config else _ONCE.get(op, OPERATIONS[op])
                calls.append(partial(function, *(rows[arg] for arg in args), rows[-1]))
            elif op != "input":
                row[:] = value
            elif value != CLUSTERS:
                inputs.append((row, value))
        return values, counts, inputs, calls

    def _compile(self, node: Node) -> int:
        if id(node) not in self._compiled:
            self._compiled[id(node)] = node, self._translate(node)
        return self._compiled[id(node)][1]

    def _translate(self, node: Node) -> int:
        if node.variables <= self._variables:
            with np.errstate(all="ignore"):
                return self._precomputed(evaluate(node, self._known))
        if node.op == "var":
            return self._emit(Instruction("input", value=node.value))
        first = self._compile(node.args[0])
        if node.op == "let":
            return first
        if node.op in ("if", "and", "or") and self.instructions[first].op == "constant":
            is_true = bool(self.instructions[first].value)
            if node.op == "if":
                return self._compile(node.args[1 if is_true else 2])
            if is_true == (node.op == "or"):
                return self._constant(is_true)
        return self._lowered(node.op, first, *map(self._compile, node.args[1:]))

    def _lowered(self, op: str, *args: int) -> int:
        """Add one of the expressions' operations, as one or more of the program's."""
        apply, a, b = self._apply, args[0], args[-1]
        match op:
            case "floordiv":
                return apply("floor", apply("div", a, b))
            case "cdiv":
                return apply("ceil", apply("div", a, b))
            case "round_up":
                return apply("mul", self._lowered("cdiv", a, b), b)
            case "mod":
                return apply("sub", a, apply("mul", self._lowered("floordiv", a, b), b))
            case "shl" | "shr":
                return self._lowered("mul" if op == "shl" else "floordiv", a, apply("pow", self._constant(2), b))
            case "abs":
                return apply("max", a, apply("sub", self._constant(0), a))
            case "ne":
                return apply("not", apply("eq", a, b))
            case "gt" | "ge":
                return apply("lt" if op == "gt" else "le", b, a)
            case "pow" if self.instructions[b].op == "constant" and self.instructions[b].value in (2, 4):
                square = apply("mul", a, a)
                return square if self.instructions[b].value == 2 else apply("mul", square, square)
            case "resident_clusters":
                return apply("clusters", a, b)
            case "sizeof":  # of a type that depends on a size
                return self._constant(math.inf)
        return apply(op, *args)

    def _apply(self, op: str, *args: int) -> int:
        if op not in _TAKES_BOOL:
            args = tuple(arg if (op, place) == ("if", 0) else self._number(arg) for place, arg in enumerate(args))
        for fixed, other in (args, args[::-1]) if op in _IDENTITIES else ():
            is_identity = self.instructions[fixed] == Instruction("constant", value=_IDENTITIES[op])
            if is_identity and (op == "mul" or self.instructions[other].op in _GIVES_BOOL):
                return other
        return self._emit(Instruction(op, args, None, any(self.instructions[arg].per_config for arg in args)))

    def _number(self, index: int) -> int:
        """Return the index of the same value as a number, since NumPy adds two booleans by `or`."""
        instruction = self.instructions[index]
        if instruction.op not in _GIVES_BOOL:
            return index
        return self._emit(Instruction("mul", (index, self._constant(1)), None, instruction.per_config))

    def _precomputed(self, array: NDArray[Any]) -> int:
        values = array.ravel().tolist()
        numbers = [self._names.setdefault(each, len(self._names)) if isinstance(each, str) else each for each in values]
        if len(set(numbers)) == 1:
            return self._constant(numbers[0])
        return self._emit(Instruction("column", (), tuple(map(float, numbers)), True))

    def _constant(self, value: float) -> int:
        return self._emit(Instruction("constant", value=float(value)))

    def _emit(self, instruction: Instruction) -> int:
        index = self._indices.setdefault(instruction, len(self.instructions))
        if index == len(self.instructions):
            self.instructions.append(instruction)
        return index
