"""This module decides which calls go through torch's dispatcher. It never imports torch first."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kernelctl.errors import InputError
from kernelctl.spec.manifest.model import Manifest

F = TypeVar("F", bound=Callable[..., Any])
# A kernel's manifest, and the function that launches it given the arguments, stream, workspace and cap on SMs.
Target = tuple[Manifest, Callable[[dict[str, Any], Any, Any, int | None], Any]]


def constant_when_traced(function: F) -> F:
    """Make torch.compile run a function of constants instead of tracing it.

    This is `torch.compiler.assume_constant_result`, which cannot be called before torch is imported.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def needs_custom_op(arguments: Mapping[str, Any]) -> bool:
    """Return whether torch must see a call, because it is being traced or because autograd follows an argument.

    `torch.jit.trace` and forward-mode AD would silently miss the kernel, so they are refused.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
        return any(isinstance(value, torch.Tensor) for value in arguments.values())
    if torch._C._is_tracing():
        raise InputError("torch.jit.trace cannot record kernelctl's kernels; use torch.export or torch.compile")
    if torch.autograd.forward_ad._current_level >= 0:
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
                raise InputError(f"{name} has a forward-mode tangent, and kernelctl's kernels have no gradients")
    if torch.is_grad_enabled():
        for value in arguments.values():
            if getattr(value, "requires_grad", False) and isinstance(value, torch.Tensor):
                return True
    return False
