"""This module works out a call's outputs from the manifest, with sizes that may be torch's symbolic integers."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernelctl.errors import InputError, unknown
from kernelctl.spec import batching
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.parser import stride_variable
from kernelctl.spec.expr.tree import OPERATIONS, Node
from kernelctl.spec.manifest.model import Manifest, Tensor
from kernelctl.spec.problem import Layout
from kernelctl.spec.tensor_info import TensorInfo, dtype_name, find_choice, strides_of

# These leave out the checks for overflow, each of which would become a guard. The real call makes them.
_OPERATIONS: dict[str, Callable[..., Any]] = OPERATIONS | {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "pow": lambda a, b: a ** int(b),
    "shl": lambda a, b: a * 2 ** int(b),
    "shr": lambda a, b: a // 2 ** int(b),
    "abs": abs,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "cdiv": lambda a, b: (a + b - 1) // b if b > 0 else -(-a // b),
    "round_up": lambda a, b: _OPERATIONS["cdiv"](a, b) * b,
}


def missing_outputs(manifest: Manifest, arguments: Mapping[str, Any]) -> dict[str, Layout]:
    """Return the layouts that the real call gives to the outputs that are not among its arguments."""
    infos: dict[str, TensorInfo] = {
        name: (value.shape, value.stride(), value.dtype, None)
        for name, value in arguments.items()
        if name in manifest.tensors
    }
    problem = _LazyProblem(manifest, batching.with_batch_axes(manifest, infos), arguments)
    return {
        name: batching.as_allocated(manifest, name, problem.layout(tensor), infos)
        for name, tensor in manifest.tensors.items()
        if tensor.role == "out" and name not in infos and (tensor.when is None or problem.evaluate(tensor.when.node))
    }


class _LazyProblem(dict[str, Any]):
    """A `_LazyProblem` finds each problem value only when an output needs it, so that tracing adds few guards."""

    def __init__(self, manifest: Manifest, infos: Mapping[str, TensorInfo], stated: Mapping[str, Any]) -> None:
        self._manifest, self._given = manifest, dict(stated)
        for name, tensor in manifest.tensors.items():
            strides = [0] * len(tensor.shape)
            if name in infos:
                shape, strides = infos[name][0], list(strides_of(infos[name]))
                if len(shape) != len(tensor.shape):
                    declared = ", ".join(expr.text for expr in tensor.shape)
                    raise InputError(f"{manifest.name}: {name} must have shape [{declared}], not {list(shape)}")
                for expr, value in zip(
                    (*tensor.shape, tensor.dtype), (*shape, dtype_name(infos[name][2])), strict=True
                ):
                    if expr.node.op == "var":
                        self._given.setdefault(expr.node.value, value)
            self.update({stride_variable(name, axis): stride for axis, stride in enumerate(strides)})

    def __missing__(self, name: str) -> Any:
        key = self._manifest.problem[name]
        if name not in self._given:
            if (expr := key.from_strides or key.default) is None:
                raise InputError(f"{self._manifest.name}: missing problem key {name!r}")
            return self.setdefault(name, self.evaluate(expr.node))
        value = self._given[name]
        if key.choices:
            typed = value if isinstance(value, str) else int(value)
            if (value := find_choice(typed, key.choices)) is None:
                raise InputError(f"{self._manifest.name}: {name}: {unknown('value', typed, key.choices)}")
        return self.setdefault(name, value)

    def evaluate(self, node: Node) -> Any:
        """Return the value of an expression. A condition on a symbolic size becomes a guard."""
        match node.op, node.args:
            case "const", _:
                return node.value
            case "var", _:
                return self[node.value]
            case "let", [body]:
                return self.evaluate(body)
            case "and", [a, b]:
                return bool(self.evaluate(a) and self.evaluate(b))
            case "or", [a, b]:
                return bool(self.evaluate(a) or self.evaluate(b))
            case "if", [test, a, b]:
                return self.evaluate(a if self.evaluate(test) else b)
        result = _OPERATIONS[node.op](*map(self.evaluate, node.args))
        return bool(result) if isinstance(result, torch.SymBool) else result

    def layout(self, tensor: Tensor) -> Layout:
        """Return a tensor's nominal layout."""
        shape = tuple(self.evaluate(expr.node) for expr in tensor.shape)
        strides: list[Any] = []
        dense = 1
        for extent, stride in reversed(list(zip(shape, tensor.strides, strict=True))):
            strides.insert(0, self.evaluate(stride.nominal.node) if stride.nominal else dense)
            is_dense = stride.nominal is None  # then max(dense, dense * extent) is in the form that torch knows
            dense = dense * torch.sym_max(extent, 1) if is_dense else torch.sym_max(dense, strides[0] * extent)
        return Layout(DTYPES[self.evaluate(tensor.dtype.node)], shape, tuple(strides))
