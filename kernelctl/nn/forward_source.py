"""This module reads the source of a module's class, to learn how it uses its linear layers."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any

_METADATA = {"shape", "size", "dim", "ndim", "dtype", "device"}
_MAY_SKIP = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension, ast.NamedExpr)


def may_read_weight(kind: type, path: Sequence[str], is_in_container: bool) -> bool:
    """Return whether a method of this class may use the weight of the layer at this path below it.

    `is_in_container` says that only lists or dicts of modules lie between the two, which a loop may go through.
    """
    for method in _methods(kind):
        is_own = not method.__module__.startswith(("transformers.", "torch."))
        for owner in _weights_read(method):
            match owner:
                case ast.Attribute(attr=name):
                    if name == path[-1]:
                        return True
                case ast.Subscript(ast.Attribute(attr=name)):
                    if is_own and name in path[-2:-1]:
                        return True
                case ast.Name("self"):
                    pass
                case _ if is_own and is_in_container:
                    return True
    return False


def names_layer_of(kind: type, parent: str, layers: Collection[str]) -> bool:
    """Return whether a method of this class refers to one of these layers of its descendant `parent`."""
    nodes = (node for method in _methods(kind) for node in ast.walk(_parsed(method)))
    owners = (node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in layers)
    return any(
        isinstance(each, ast.Subscript) if parent.isdecimal() else getattr(each, "attr", "") == parent
        for each in owners
    )


@cache
def _methods(kind: type) -> list[Any]:
    """Return a class's methods, but for its initialisers and those that every model has."""
    return [
        method
        for base in kind.__mro__
        for name, method in vars(base).items()
        if inspect.isfunction(method) and not name.lstrip("_").startswith(("init", "reset", "tie"))
        if not base.__module__.startswith(("torch.nn.modules.module", "transformers.modeling_utils", "kernelctl."))
    ]


@cache
def _weights_read(method: Any) -> list[ast.expr]:
    """Return each X of an `X.weight` in a method."""
    return [
        node.value for node in ast.walk(_parsed(method)) if isinstance(node, ast.Attribute) and node.attr == "weight"
    ]


@cache
def layers_sharing_an_input(kind: Any, layers: frozenset[str]) -> list[list[str]]:
    """Return the groups of these layers that the class's `forward` always calls together, on one unchanged tensor."""
    tree = _parsed(kind.forward)
    calls = Counter(call[0] for node in ast.walk(tree) if (call := _layer_call(node, layers)))
    once = {name for name, count in calls.items() if count == 1}
    blocks = [getattr(node, part, None) for node in ast.walk(tree) for part in ("body", "orelse")]
    # Names that meet in an assignment, other than through a layer, may be views of one tensor.
    related = [_names_used(node, once) for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    groups = [group for block in blocks if isinstance(block, list) for group in _groups(block, once, related)]
    return [group for group in groups if len(group) > 1]


def _groups(block: list[ast.stmt], layers: set[str], related: list[set[str]]) -> Iterator[list[str]]:
    """Yield the layers that consecutive statements call on one variable, while nothing else touches it."""
    runs: dict[str, list[str]] = {}
    for statement in block:
        is_simple = _is_simple(statement)
        in_order = sorted((node for node in ast.walk(statement) if isinstance(node, ast.Call)), key=_position)
        calls = [call for node in in_order if is_simple and (call := _layer_call(node, layers))]
        for layer, variable in calls:
            runs.setdefault(variable, []).append(layer)
        used = _names_used(statement, layers)
        read = _names_used(getattr(statement, "value", None) or statement, layers)
        for variable in list(runs):
            aliases = {variable}.union(*(names for names in related if variable in names))
            if not is_simple or variable in used or aliases & read:
                yield [name for name in runs.pop(variable) if not (aliases & read and (name, variable) in calls)]
    yield from runs.values()


def _position(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _is_simple(statement: ast.stmt) -> bool:
    """Return whether all of a statement runs, and none of it plainly writes to a tensor."""
    return isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return) and not any(
        isinstance(node, _MAY_SKIP)
        or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.Attribute) and node.attr.endswith("_"))
        for node in ast.walk(statement)
    )


def _layer_call(node: ast.AST, layers: Collection[str]) -> tuple[str, str] | None:
    """Return the layer and the variable of a call such as `self.q_proj(x)`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), layer), [ast.Name(variable)], []) if layer in layers:
            return layer, variable
    return None


def _names_used(node: ast.AST, layers: Collection[str]) -> set[str]:
    """Return the variables under a node, leaving out those that only go to a layer or give their shape or type."""
    if _layer_call(node, layers) or (isinstance(node, ast.Attribute) and node.attr in _METADATA):
        return set()
    if isinstance(node, ast.Name):
        return {node.id} - {"self"}
    return set().union(*(_names_used(child, layers) for child in ast.iter_child_nodes(node)))


@cache
def _parsed(function: Any) -> ast.Module:
    """Return a function's syntax tree, which is empty if its source cannot be had."""
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return ast.Module([], [])
