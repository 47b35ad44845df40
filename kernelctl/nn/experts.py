"""This module runs the expert layers of a transformers model on `ops.moe`.

For each implementation NAME that transformers has, it registers `kernelctl_NAME`, which hands NAME the calls that the
kernel cannot take.
"""

import inspect
from typing import Any, NamedTuple

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from kernelctl import ops
from kernelctl.nn.activations import name_of_gated, name_of_plain
from kernelctl.nn.eligibility import CannotSwap, check_device, check_plain, takes_call

_PREFIX = "kernelctl_"
_ORIGINALS = ("eager", "auto", "grouped_mm", "batched_mm")
_MAX_TOP_K = 32
# Each order of a gated weight's rows, with a function that lays `gate` and `up` out that way.
_GATE_ORDERS: dict[str, Any] = {
    "gate_first": lambda gate, up: torch.cat([gate, up], -1),
    "up_first": lambda gate, up: torch.cat([up, gate], -1),
    "interleaved": lambda gate, up: torch.stack([gate, up], -1).flatten(-2),
}


class _Settings(NamedTuple):
    """`_Settings` marks swapped experts. Unpickling one imports this module, which registers their implementation."""

    activation: str
    gate_order: str


def is_experts(module: torch.nn.Module) -> bool:
    """Return whether a module holds a layer's experts as stacked tensors."""
    is_stacked = any(each.dim() == 3 for each in module.parameters(recurse=False))
    return uses_registry(module) or (is_stacked and "Experts" in type(module).__name__)


def uses_registry(module: torch.nn.Module) -> bool:
    """Return whether a module's `forward` comes from transformers' registry of experts."""
    closure = getattr(type(module).forward, "__closure__", None) or ()
    return any(cell.cell_contents is ALL_EXPERTS_FUNCTIONS for cell in closure)


def activation_and_order(module: Any) -> tuple[str, str]:
    """Return the experts' activation and the order of their gate's rows, as `ops.moe` names them."""
    if not uses_registry(module):
        raise CannotSwap("it does not use transformers' registry of experts")
    for flag, value in vars(module).items():
        if flag.startswith("has_") and value is True and flag not in ("has_gate", "has_bias"):
            raise CannotSwap(f"it sets {flag}")
    if any(child.state_dict() for child in module.children()):
        raise CannotSwap("its activation has weights")
    if not module.has_gate and (name := name_of_plain(module.act_fn)):
        return name, "none"
    for order, joined in _GATE_ORDERS.items() if module.has_gate else ():
        if name := name_of_gated(lambda gate, up, joined=joined: module._apply_gate(joined(gate, up))):  # type: ignore[misc]
            return name, order
    raise CannotSwap("the kernel does not have its activation")


def stacked_experts(module: Any, gate_order: str) -> ops.Experts:
    """Return a module's 16-bit experts as `ops.moe` takes them, with no copy."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    w1, w2 = getattr(module, first), module.down_proj
    if module.is_transposed:
        w1, w2 = w1.mT, w2.mT
    if not module.has_bias:
        return ops.Experts(w1, w2, gate_order=gate_order)
    bias = getattr(module, f"{first}_bias")
    return ops.Experts(w1, w2, w1_bias=bias, w2_bias=module.down_proj_bias, gate_order=gate_order)


def check_experts(module: Any) -> tuple[str, str]:
    """Return the activation and the gate's order of 16-bit experts that the kernel can run, or raise `CannotSwap`."""
    activation, order = activation_and_order(module)
    check_plain(module)
    _, hidden, width = stacked_experts(module, order).w2.shape
    if hidden % 8 or width % 8:
        raise CannotSwap(f"its sizes, {hidden} and {width}, are not both multiples of 8")
    return activation, order


def swap_experts(module: Any) -> None:
    """Make a module of 16-bit experts run on `ops.moe`."""
    settings = check_experts(module)
    check_device(module.down_proj.device)
    original = str(module.config._experts_implementation or "eager").removeprefix(_PREFIX)
    if original not in _ORIGINALS:
        raise CannotSwap(f"it runs on {original}")
    if module.is_transposed:  # the kernel reads along the inputs, so the weights keep their shapes and change strides
        for weight in (module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj):
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.detach().mT.contiguous().mT
    module._kernelctl_settings = _Settings(*settings)
    module.config._experts_implementation_internal = _PREFIX + original


def _forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    if hasattr(module, "_kernelctl_settings") and hidden_states.dim() == 2 and top_k_index.shape[-1] <= _MAX_TOP_K:
        activation, order = module._kernelctl_settings
        experts = stacked_experts(module, order)
        needs_gradient = torch.is_grad_enabled() and top_k_weights.requires_grad
        is_dense = experts.w1.stride(2) == experts.w2.stride(2) == 1
        if is_dense and not needs_gradient and takes_call(hidden_states, list(module._parameters.values())):
            x, ids, weights = hidden_states.contiguous(), top_k_index.contiguous(), top_k_weights.contiguous()
            return ops.moe(x, experts, ids, weights, activation=activation)
    original = module.config._experts_implementation.removeprefix(_PREFIX)
    forward = inspect.unwrap(type(module).forward) if original == "eager" else ALL_EXPERTS_FUNCTIONS[original]
    return forward(module, hidden_states, top_k_index, top_k_weights)


for _original in _ORIGINALS:
    ExpertsInterface.register(_PREFIX + _original, _forward)
