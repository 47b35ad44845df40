"""This module finds a module's layers that can share a GEMM, and fuses them."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from kernelctl.nn.eligibility import CannotSwap
from kernelctl.nn.forward_source import layers_sharing_an_input
from kernelctl.nn.gated_mlp import GatedParts, find_gated_parts, fuse_gate
from kernelctl.nn.linear import Linear
from kernelctl.nn.quantized import QuantizedLinear
from kernelctl.nn.shared_input import SharedInput
from kernelctl.nn.stacking import stack


def fuse_children(module: Any, shared: Collection[int], takes_views: bool) -> Iterator[tuple[bool, str]]:
    """Fuse what can be among a module's swapped children. Yield whether each group was, and a text for the report.

    `shared` has the ids of the parameters whose memory another module has too.
    """
    layers = {name: child for name, child in module._modules.items() if isinstance(child, Linear | QuantizedLinear)}
    dense = [name for name, layer in layers.items() if isinstance(layer, Linear)]
    parts = find_gated_parts(module, layers)
    if parts is not None and parts.is_packed:
        yield True, _gated_text(parts)
    elif parts is not None and set(parts.inputs) <= set(dense) and _are_halves([layers[name] for name in parts.inputs]):
        reason = _stack([layers[name] for name in parts.inputs], shared)
        if reason is None:
            fuse_gate(module, parts)
        yield reason is None, _gated_text(parts) if reason is None else f"{_listed(parts.inputs)} not fused: {reason}"
    elif len(layers) > 1:
        for names in layers_sharing_an_input(module.__class__, frozenset(layers)):
            members = [layers[name] for name in names]
            reason = _stack(members, shared)
            if reason is None and all(member.shared_input is None for member in members):
                SharedInput(module, names, takes_views)
            yield reason is None, _listed(names) if reason is None else f"{_listed(names)} not fused: {reason}"


def _are_halves(layers: list[Any]) -> bool:
    return len({layer.out_features for layer in layers}) == 1 and len(layers) * layers[0].out_features % 16 == 0


def _stack(layers: list[Any], shared: Collection[int]) -> str | None:
    """Stack layers, and return None, or else the reason that they cannot be."""
    if any(id(parameter) in shared for layer in layers for parameter in layer.parameters()):
        return "another module shares their weights"
    try:
        stack(layers)
    except CannotSwap as reason:
        return str(reason)
    return None


def shared_parameters(model: torch.nn.Module) -> set[int]:
    """Return the ids of the parameters that the model has under two names, or that start where another does."""
    by_address: dict[Any, list[int]] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        if type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided:
            by_address.setdefault((parameter.device, parameter.data_ptr() or id(parameter)), []).append(id(parameter))
    return {each for ids in by_address.values() if len(ids) > 1 for each in ids}


def _gated_text(parts: GatedParts) -> str:
    return _listed([*parts.inputs, parts.activation])


def _listed(names: Collection[str]) -> str:
    return " + ".join(names)
