"""This module defines the 16-bit linear layers. A layer becomes one by a change of class, and nothing else."""

import sys
from typing import Any

import torch

from kernelctl.nn.eligibility import CannotSwap, check_device, check_plain, takes_call
from kernelctl.nn.products import DENSE, Tensors, multiply
from kernelctl.nn.shared_input import SharedInput
from kernelctl.nn.stacking import Stackable


class Linear(torch.nn.Linear, Stackable):
    """A `Linear` is torch's, but runs on `ops.gemm` unless a call needs a gradient or a cast, or is not on a GPU."""

    weight_format = DENSE
    shared_input: SharedInput | None = None

    def tensors(self) -> Tensors:
        weight, bias = self.weight, self.bias
        return {"data": weight} if bias is None else {"data": weight, "bias": bias}

    def takes(self, x: torch.Tensor) -> bool:
        return takes_call(x, list(self.tensors().values()))

    def forward(self, input: torch.Tensor) -> Any:
        if self.shared_input is not None and (output := self.shared_input.output_of(self, input)) is not None:
            return output
        tensors = self.tensors()
        if takes_call(input, list(tensors.values())):
            return multiply(input, DENSE, self.out_features, tensors)
        return super().forward(input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernelctl=gemm"


def is_linear(module: torch.nn.Module) -> bool:
    """Return whether a module is a 16-bit linear layer of any class, swapped or not."""
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def is_conv1d(module: torch.nn.Module) -> bool:
    """Return whether a module is transformers' linear layer with a transposed weight, which GPT-2 has."""
    return isinstance(module, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def matrix_of(layer: Any) -> Any:
    """Return a linear layer's weight as [N, K]."""
    return layer.weight.T if is_conv1d(layer) else layer.weight


def check_class(layer: torch.nn.Module) -> None:
    """Raise `CannotSwap` if a linear layer has a class of its own, which may compute something else."""
    kind = type(layer)
    if kind is not torch.nn.Linear and kind.__module__ != "transformers.pytorch_utils" and not _is_ours(kind):
        raise CannotSwap(f"it is a {kind.__name__}, which may differ from a plain linear layer")


def swap_linear(layer: Any) -> None:
    """Make a 16-bit linear layer run on `ops.gemm`."""
    check_class(layer)
    check_plain(layer)
    check_device(layer.weight.device)
    n, k = matrix_of(layer).shape
    if n % 8 or k % 8 or not n * k:
        raise CannotSwap(f"its sizes, {n} and {k}, are not both multiples of 8, as the fast kernels need")
    if is_conv1d(layer):
        from kernelctl.nn.conv1d import Conv1D

        layer.__class__ = Conv1D
    else:
        layer.__class__ = Linear


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("kernelctl.nn.")
