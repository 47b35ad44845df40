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

from kernelctl.errors import InputError
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import Node, Scope, Value, cdiv, round_up

CHUNK = 1 << 16  # combinations that are evaluated together
MAX_COMBINATIONS = 20_000_000  # of one variant's params, once its conditions have been applied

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
    if math.prod(shape) > MAX_COMBINATIONS:
        return _passing_by_pruning(axes, conditions, known)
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


def values_at(axes: Mapping[str, Sequence[Value]], name: str, places: NDArray[np.intp]) -> Any:
    """Return one param's value in each of the combinations at these indices."""
    return np.asarray(axes[name])[places // _stride(axes, name) % len(axes[name])]


def _stride(axes: Mapping[str, Sequence[Value]], name: str) -> int:
    return math.prod(map(len, list(axes.values())[list(axes).index(name) + 1 :]))


def _passing_by_pruning(
    axes: Mapping[str, Sequence[Value]], conditions: Sequence[Node], known: Scope
) -> NDArray[np.intp]:
    """Return what `passing_combinations` does, for a product that is too large to hold.

    Params are added one at a time, and each condition prunes the combinations as soon as all its params are there.
    """
    total = math.prod(map(len, axes.values()))
    too_many = f"{total:,} combinations, of which the conditions leave more than the limit of {MAX_COMBINATIONS:,}"
    if total >= 1 << 63:
        raise InputError(f"{total:,} combinations are more than the limit of 2**63 before the conditions apply")
    fixed = {name: np.asarray(value) for name, value in known.items()}
    places, unbound, waiting = np.zeros(1, np.intp), dict(axes), list(conditions)
    while unbound:
        needs = [[name for name in unbound if name in condition.variables] for condition in waiting]
        name = min(filter(None, needs), key=lambda names: math.prod(len(axes[n]) for n in names), default=[*unbound])[0]
        if not waiting and len(places) * math.prod(map(len, unbound.values())) > MAX_COMBINATIONS:
            raise InputError(too_many)
        steps = np.arange(len(unbound.pop(name))) * _stride(axes, name)
        ready = [condition for condition in waiting if condition.variables.isdisjoint(unbound)]
        waiting = [condition for condition in waiting if not condition.variables.isdisjoint(unbound)]
        kept, count = [], 0
        for part in np.array_split(places, len(places) * len(steps) // CHUNK + 1):
            part = np.add.outer(part, steps).ravel()
            for condition in ready:
                scope = fixed | {each: values_at(axes, each, part) for each in axes if each in condition.variables}
                with np.errstate(all="ignore"):
                    part = part[np.broadcast_to(evaluate(condition, scope) != 0, part.shape)]
            kept.append(part)
            if (count := count + len(part)) > MAX_COMBINATIONS:
                raise InputError(too_many)
        places = np.concatenate(kept)
    return np.sort(places)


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
