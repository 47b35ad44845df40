"""This module decides whether the kernels can take a module's weights, and whether they can take one call."""

from collections.abc import Collection

import torch

DEVICE_TYPE = "cuda"
DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


class CannotSwap(Exception):
    """A module must be left as it is. The message is the reason that the report gives."""


def check_plain(module: torch.nn.Module) -> None:
    """Raise `CannotSwap` unless the module runs its class's `forward`, on ordinary 16-bit parameters."""
    if "forward" in vars(module):
        raise CannotSwap("another library has replaced its forward")
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) is not torch.nn.Parameter or parameter.layout != torch.strided:
            raise CannotSwap(f"its {name} is not a plain dense tensor")
        if parameter.is_meta:
            raise CannotSwap("its weights have not been loaded")
        if parameter.dtype not in DTYPES:
            raise CannotSwap(f"its {name} is {str(parameter.dtype).removeprefix('torch.')}, not bfloat16 or float16")


def check_device(device: torch.device) -> None:
    """Raise `CannotSwap` unless the tensor-core kernels run on this device."""
    if device.type != DEVICE_TYPE:
        raise CannotSwap(f"it is on {device}, not on a GPU")
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
        raise CannotSwap("the kernels need an NVIDIA GPU of sm80 or later")


def takes_call(x: torch.Tensor, others: Collection[torch.Tensor]) -> bool:
    """Return whether a kernel gives what torch would for these tensors. It cannot if a gradient or a cast is due."""
    if x.device.type != DEVICE_TYPE or x.dtype not in DTYPES or x.is_nested:
        return False
    if torch.is_autocast_enabled(DEVICE_TYPE) and torch.get_autocast_dtype(DEVICE_TYPE) != x.dtype:
        return False
    if torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in others)):
        return False
    return all(each.dtype == x.dtype for each in others)
