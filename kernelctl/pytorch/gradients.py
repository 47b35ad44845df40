"""This module gives a custom op a backward pass that raises an error, so that no gradient is lost in silence."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelctl.errors import KernelctlError

NO_GRADIENT = "kernelctl's operators have no gradients; call them under torch.no_grad(), or detach their inputs"


def refuse_gradients(op: Any) -> None:
    """Register a backward pass for a `torch.library.custom_op`, which raises when it is run."""
    op.register_autograd(_backward, setup_context=_keep_shapes)


def _refuse(gradient: Any, shape: Sequence[int], dtype: Any) -> Any:
    raise KernelctlError(NO_GRADIENT)


# torch.compile traces the backward pass along with the forward one. As an op, the refusal waits until it is run.
_no_gradient = torch.library.custom_op(
    "kernelctl::no_gradient", _refuse, mutates_args=(), schema="(Tensor of, SymInt[] shape, ScalarType dtype) -> Tensor"
)
_no_gradient.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))


def _keep_shapes(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.inputs = _each_tensor(inputs, lambda tensor: torch.empty_like(tensor, device="meta"))


def _backward(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    wanted = ctx.inputs[: len(ctx.needs_input_grad)]
    return tuple(_each_tensor(wanted, lambda like: _no_gradient(gradients[0], like.shape, like.dtype)))


def _each_tensor(values: Sequence[Any], function: Callable[[Any], Any]) -> list[Any]:
    """Apply a function to each tensor. As autograd wants, lists of tensors stay lists and other values become None."""
    results: list[Any] = []
    for value in values:
        if isinstance(value, list) and all(isinstance(each, torch.Tensor) for each in value):
            results.append([function(each) for each in value])
        else:
            results.append(function(value) if isinstance(value, torch.Tensor) else None)
    return results
