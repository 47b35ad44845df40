"""This module finds gated MLPs, and runs each one's gate, up projection and activation as one GEMM."""

import copy
import dis
import inspect
import operator
from collections.abc import Collection, Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx

from kernelctl.errors import InputError
from kernelctl.nn.activations import name_of_plain
from kernelctl.nn.stacking import can_run_together, run_together

# An instruction with one of these in its name branches, or has an effect that tracing would not record.
_UNTRACEABLE = ("JUMP", "FOR_ITER", "POP_TOP", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE")


class GatedParts(NamedTuple):
    """`GatedParts` names the children of a module that computes `down(activation(gate(x)) * up(x))`."""

    inputs: tuple[str, ...]  # the gate and up layers, or the one layer that has the gate's rows and then up's
    down: str
    activation: str  # as the kernels call it
    activation_child: tuple[str, type] | None  # its name and class, unless the activation is a function
    attributes: tuple[tuple[str, Hashable], ...] = ()  # what else `forward` reads of its module, such as that function
    is_packed: bool = False  # whether `inputs` is one quantised layer, which applies the activation itself


class GatedMlp(torch.nn.Module):
    """`GatedMlp` is put in front of an MLP's own class, whose `forward` still serves each call that cannot be fused."""

    parts: GatedParts

    def forward(self, *args: Any, **options: Any) -> Any:
        parts, children = self.parts, self._modules
        if parts.is_packed:
            if _has_other_activation(self, parts):
                raise InputError(
                    f"{type(self).__name__}: its activation is part of a quantised layer, so it cannot be replaced or "
                    "hooked; do that before it is quantised"
                )
            return children[parts.down](children[parts.inputs[0]](*args, *options.values()))
        layers = [children[name] for name in parts.inputs]
        if len(args) != 1 or options or needs_every_call(self, parts) or not can_run_together(args[0], layers):
            return super().forward(*args, **options)
        return children[parts.down](run_together(args[0], layers, parts.activation))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_gated, (type(self).__bases__[1], self.parts), self.__getstate__()


def fuse_gate(module: torch.nn.Module, parts: GatedParts) -> None:
    """Make a module run its gate in one GEMM. It stays an instance of its class, with the same children and hooks."""
    original = type(module).__bases__[1] if isinstance(module, GatedMlp) else type(module)
    module.__class__ = _gated_class(original, parts)


def needs_every_call(module: torch.nn.Module, parts: GatedParts) -> bool:
    """Return whether one of the calls that fusing the gate would skip has a hook, or is now another activation."""
    return _has_other_activation(module, parts) or any(_has_hook(module._modules[name]) for name in parts.inputs)


def _has_other_activation(module: torch.nn.Module, parts: GatedParts) -> bool:
    if any(getattr(module, name, None) != value for name, value in parts.attributes):
        return True
    if parts.activation_child is None:
        return False
    child = module._modules.get(parts.activation_child[0])
    return type(child) is not parts.activation_child[1] or _has_hook(child)


def _has_hook(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


@cache
def _gated_class(original: type, parts: GatedParts) -> type:
    return type(original.__name__, (GatedMlp, original), {"parts": parts})


def _new_gated(original: type, parts: GatedParts) -> Any:
    return object.__new__(_gated_class(original, parts))


def find_gated_parts(module: torch.nn.Module, layers: Collection[str]) -> GatedParts | None:
    """Return the parts of a module whose `forward` is a gated MLP and nothing else."""
    if isinstance(module, GatedMlp):
        return module.parts
    if not 1 <= len(layers) <= 3 or len(module._modules) > 5 or "forward" in vars(module):
        return None
    if not _is_straight(module.__class__):
        return None
    try:
        parts = _match(module, list(_ChildrenAsLeaves(autowrap_modules=()).trace(copy.copy(module)).nodes), layers)
    except Exception:  # a forward that is no plain MLP may raise anything when it is given a symbol
        return None
    read = tuple((name, vars(module)[name]) for name in type(module).forward.__code__.co_names if name in vars(module))
    return parts._replace(attributes=read) if parts and all(_is_constant(value) for _, value in read) else None


def _is_constant(value: object) -> bool:
    """Return whether a value can change only by being replaced. A bound method can change with its object."""
    return isinstance(value, str | int) or (inspect.isroutine(value) and not inspect.ismethod(value))


@cache
def _is_straight(kind: Any) -> bool:
    """Return whether one trace shows all that a class's `forward` can do: it has no branch, side effect or helper."""
    code = getattr(kind.forward, "__code__", None)
    if code is None or code.co_freevars or any(hasattr(kind, name) for name in code.co_names):
        return False
    return not any(part in each.opname for each in dis.get_instructions(code) for part in _UNTRACEABLE)


class _ChildrenAsLeaves(fx.Tracer):
    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return True


def _match(module: torch.nn.Module, nodes: list[fx.Node], layers: Collection[str]) -> GatedParts | None:
    def is_layer_of_input(node: fx.Node) -> bool:
        return node.op == "call_module" and node.target in layers and node.args == (nodes[0],) and not node.kwargs

    match nodes:
        case [*_, fx.Node(target=operator.mul) as product, fx.Node(op="call_module") as down, output]:
            if output.args != (down,) or down.args != (product,) or down.kwargs or down.target not in module._modules:
                return None
        case _:
            return None
    for activation, up in (product.args, product.args[::-1]):
        if len(activation.args) != 1 or activation.target in layers:
            continue
        gate = activation.args[0]
        inputs: tuple[str, ...]
        if len(nodes) == 7 and gate is not up and is_layer_of_input(gate) and is_layer_of_input(up):
            inputs = (gate.target, up.target)
        elif len(nodes) == 9 and (whole := _split_into(gate, up)) and is_layer_of_input(whole):
            inputs = (whole.target,)
        else:
            continue
        if name := _activation_name(module, activation):
            is_child = activation.op == "call_module"
            child = (activation.target, type(module._modules[activation.target])) if is_child else None
            return GatedParts(inputs, down.target, name, child)
    return None


def _split_into(first: fx.Node, second: fx.Node) -> fx.Node | None:
    """Return the tensor that these are the first and second halves of, along its last axis."""
    if first.target is not operator.getitem or second.target is not operator.getitem:
        return None
    chunk = first.args[0]
    is_halving = chunk.target in ("chunk", torch.chunk) and (*chunk.args[1:], *chunk.kwargs.values()) == (2, -1)
    return chunk.args[0] if is_halving and (first.args, second.args) == ((chunk, 0), (chunk, 1)) else None


def _activation_name(module: torch.nn.Module, node: fx.Node) -> str | None:
    if node.op == "call_function":
        return name_of_plain(lambda x: node.target(x, **node.kwargs))
    if (
        node.op == "call_module"
        and node.target in module._modules
        and not (child := module._modules[node.target]).state_dict()
    ):
        return name_of_plain(lambda x: child.forward(x, **node.kwargs))
    return None
