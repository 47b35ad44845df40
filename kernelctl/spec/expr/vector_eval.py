"""This module applies rules to millions of combinations at once, with NumPy.

A combination that keeps the rules always passes. So may one for which a rule is `Undefined`, since arrays wrap around
and divide by zero in silence: the caller must check each one that passes again with `Expr`.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import Node, Scope, Value, cdiv, round_up

CHUNK = 1 << 16  # combinations that are evaluated together

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "pow": lambda a, b: np.power(a, np.clip(b, 0, 64)),
    "shl": np.left_shift,
    "shr": np.right_shift,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "not": np.logical_not,
    "and": np.logical_and,
    "or": np.logical_or,
    "if": np.where,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "cdiv": cdiv,
    "round_up": round_up,
    "sizeof": lambda names: sum((names == name) * dtype.size for name, dtype in DTYPES.items()),
    "resident_clusters": lambda counts, size: np.pad(counts, 1)[np.clip(size, 0, len(counts) + 1)],
    "div": np.true_divide,
    "sqrt": np.sqrt,
    "log2": np.log2,
}


def passing_combinations(
    axes: Mapping[str, Sequence[Value]], conditions: Sequence[Node], known: Scope
) -> NDArray[np.intp]:
    """Return the indices of the combinations that pass, in `itertools.product(*axes.values())`.

    Each param lies along an axis of its own, so that a condition costs only as much as the params that it reads.
    """
    names, shape = list(axes), [len(values) for values in axes.values()]
    if 0 in shape:
        return np.empty(0, np.intp)
    split = 0
    while split < len(names) - 1 and math.prod(shape[split + 1 :]) * 4 > CHUNK:
        split += 1
    inner = [name for name in names[split:] if len(axes[name]) != 1]
    outer = [name for name in names if name not in inner]
    fixed = {name: np.asarray(value) for name, value in known.items()}
    fixed |= zip(inner, np.meshgrid(*(axes[name] for name in inner), indexing="ij", sparse=True), strict=True)
    passed = np.ones((math.prod(shape[:split]), *(len(axes[name]) for name in inner)), bool)
    with np.errstate(all="ignore"):
        for index, values in enumerate(itertools.product(*(axes[name] for name in outer))):
            scope = fixed | dict(zip(outer, map(np.asarray, values), strict=True))
            for condition in conditions:
                passed[index] &= evaluate(condition, scope) != 0
                if not passed[index].any():
                    break
    return np.flatnonzero(passed)


def evaluate(node: Node, scope: Scope) -> Any:
    """Return a node's value when some variables are arrays. Call it under `np.errstate(all="ignore")`."""
    if node.op == "const":
        result = node.value
    elif node.op in ("var", "let"):
        if node.value not in scope:
            scope[node.value] = evaluate(node.args[0], scope)
        result = scope[node.value]
    else:
        result = _OPERATIONS[node.op](*(evaluate(arg, scope) for arg in node.args))
    array = np.asarray(result)
    return array.astype(np.int64) if array.dtype == bool else array
