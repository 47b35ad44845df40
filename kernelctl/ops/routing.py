"""Which calls go through torch's dispatcher: those that are traced, and those that autograd must see."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

from kernelctl.pytorch.gradients import requires_grad

P = ParamSpec("P")


def routed(direct: Callable[P, Any]) -> Callable[P, Any]:
    """`direct`, or its namesake in `torch_library` where torch has to know of the call. torch.compile traces this."""
    name = direct.__name__

    @functools.wraps(direct)
    def operator(*args: P.args, **kwargs: P.kwargs) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and (
            torch.compiler.is_dynamo_compiling()
            or torch._C._len_torch_dispatch_stack()  # other tracers, whose tensors have no memory
            or (torch.is_grad_enabled() and requires_grad((*args, *kwargs.values()), torch.Tensor))
        ):
            from kernelctl.ops import torch_library

            return getattr(torch_library, name)(*args, **kwargs)
        return direct(*args, **kwargs)

    operator.__module__ = "kernelctl.ops"  # where pickle finds it
    return operator
