"""This module gives a model's linear layers quantised weights, from a checkpoint or by rounding their own."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from kernelctl import ops
from kernelctl.errors import InputError
from kernelctl.nn.eligibility import CannotSwap
from kernelctl.nn.forward_source import may_read_weight, names_layer_of
from kernelctl.nn.gated_mlp import GatedParts, find_gated_parts, fuse_gate, needs_every_call
from kernelctl.nn.linear import check_class, matrix_of
from kernelctl.nn.quantized import QuantizedLinear
from kernelctl.threads import parallel_map

# A function of layers' names that returns their weights stacked along N, packed as a gate and its up if it is asked to.
Reader = Callable[[list[str], bool], Any]
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


class _Group(NamedTuple):
    """A `_Group` is a layer, or the gate and up projection of one MLP, which are packed as one weight."""

    names: list[str]
    mlp: Any = None
    parts: GatedParts | None = None


def check_quantizable(model: torch.nn.Module, name: str) -> None:
    """Raise `CannotSwap` if the model may need more of a linear layer than its output."""
    check_class(layer := model.get_submodule(name))
    if not any(own == "weight" for own, _ in layer.named_parameters(recurse=False)):
        raise CannotSwap("its weight is made from other parameters")
    path, owners = name.split("."), owners_of(model, name)
    for depth, owner in enumerate(owners):
        is_in_container = all(isinstance(each, _CONTAINERS) for each in owners[depth + 1 :])
        if may_read_weight(type(owner), path[depth:], is_in_container):
            raise CannotSwap(f"{type(owner).__name__} reads its weight directly")


def owners_of(model: torch.nn.Module, name: str) -> list[torch.nn.Module]:
    """Return the modules that hold the named one, from the outermost in."""
    path = name.split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]


def quantize_layers(model: torch.nn.Module, names: Collection[str], read: Reader, threads: int = 1) -> None:
    """Replace these linear layers' weights with what `read` gives, freeing each before the next is made.

    A layer for which `read` returns None is left.
    """

    def read_group(group: _Group) -> list[tuple[_Group, Any]]:
        if group.parts is not None:
            with suppress(InputError):  # they cannot be stacked; any other fault is met again below
                return [(group, read(group.names, True))]
        return [(_Group([name]), read([name], False)) for name in group.names]

    for results in parallel_map(read_group, list(_groups(model, names)), lambda: threads):
        for group, weight in results:
            if weight is not None:
                _install(model, group, weight)


def rounded(layers: list[Any], bits: int, group: int, gated: bool) -> Any:
    """Return the stacked weights of 16-bit layers, rounded to nearest."""
    if len({(layer.bias is None, layer.weight.dtype, layer.weight.device) for layer in layers}) > 1:
        raise InputError("the layers differ in type or device, or only some have a bias")
    matrix = torch.cat([matrix_of(layer).detach() for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
    return ops.quantize_weight(matrix, bits, group, bias=bias, gated=gated)


def _groups(model: torch.nn.Module, names: Collection[str]) -> Iterator[_Group]:
    siblings: dict[str, list[str]] = {}
    for name in names:
        parent, _, child = name.rpartition(".")
        siblings.setdefault(parent, []).append(child)
    for parent, children in siblings.items():
        mlp, prefix = model.get_submodule(parent), parent and f"{parent}."
        parts = find_gated_parts(mlp, children)
        if parts is not None and _can_pack_together(mlp, parts, children) and not _is_named_above(model, parent, parts):
            yield _Group([prefix + child for child in parts.inputs], mlp, parts)
            children = [child for child in children if child not in parts.inputs]
        yield from (_Group([prefix + child]) for child in children)


def _can_pack_together(mlp: Any, parts: GatedParts, children: list[str]) -> bool:
    if not set(parts.inputs) <= set(children) or needs_every_call(mlp, parts):
        return False
    shapes = {matrix_of(mlp._modules[name]).shape for name in parts.inputs}
    return len(shapes) == 1 and (len(parts.inputs) == 1 or not hasattr(mlp, "gate_up_proj"))


def _is_named_above(model: torch.nn.Module, mlp: str, parts: GatedParts) -> bool:
    """Return whether a module around an MLP uses its gate or up layer, which packing them together would remove."""
    return any(names_layer_of(type(each), mlp.rpartition(".")[2], parts.inputs) for each in owners_of(model, mlp))


def _install(model: torch.nn.Module, group: _Group, weight: Any) -> None:
    mlp, parts = group.mlp, group.parts
    layer = QuantizedLinear.replace(model.get_submodule(group.names[0]), weight, parts and parts.activation)
    if parts is None:
        return
    if len(parts.inputs) == 2:
        for name in parts.inputs:
            delattr(mlp, name)
        mlp.gate_up_proj = layer
        parts = parts._replace(inputs=("gate_up_proj",))
    fuse_gate(mlp, parts._replace(is_packed=True))
