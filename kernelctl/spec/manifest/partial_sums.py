"""This module reads an output of partial sums, whose first extent depends on params, as in `f32[cdiv(n, BLOCK)]`.

Callers cannot know the config, so they see the largest extent that any config has. A call zeroes the rows that its
config does not write, and so the sum over the first axis is the same for every config.
"""

import ast
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import SymbolTable
from kernelctl.spec.expr.tree import Expr, Node, Value, constant
from kernelctl.spec.manifest.model import Param

MAX_COMBINATIONS = 256  # of the params in one extent

VariantParams = Mapping[str, Mapping[str, Param]]  # by the variant's name


def params_in(tree: ast.expr, names: SymbolTable, variants: VariantParams) -> list[str]:
    """Return the params, of any variant, that an extent mentions."""
    mentioned = dict.fromkeys(each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and each.id not in names)
    return [name for name in mentioned if any(name in params for params in variants.values())]


def read_rows(item: DocValue, tree: ast.expr, outer: SymbolTable, variants: VariantParams) -> tuple[Expr, Expr]:
    """Return the extent as it is written, and its largest value over all configs, which needs only the problem."""
    used, names = params_in(tree, outer, variants), SymbolTable(outer)
    combinations: dict[tuple[Value, ...], None] = {}
    for variant, params in variants.items():
        if missing := [name for name in used if name not in params]:
            raise item.error(f"its size depends on {missing[0]}, which the variant {variant} does not have")
        values = [params[name].values for name in used]
        combinations |= dict.fromkeys(itertools.islice(itertools.product(*values), MAX_COMBINATIONS + 1))
    if len(combinations) > MAX_COMBINATIONS:
        raise item.error(f"the params in its size have more than {MAX_COMBINATIONS} combinations")
    for name, column in zip(used, zip(*combinations, strict=True), strict=True):
        if len({isinstance(value, str) for value in column}) > 1:
            raise item.error(f"its size depends on {name}, which is a number in one variant and a name in another")
        names.declare(name, column)
    rows = names.convert(item, tree)
    each = dict.fromkeys(_substituted(rows.node, dict(zip(used, row, strict=True))) for row in combinations)
    return rows, Expr(f"the largest {rows.text}", _largest(list(each)))


def _substituted(node: Node, values: Mapping[str, Value]) -> Node:
    if node.op == "var" and node.value in values:
        return constant(values[node.value])
    return replace(node, args=tuple(_substituted(arg, values) for arg in node.args))


def _largest(nodes: Sequence[Node]) -> Node:
    """Return the maximum of the nodes, as a tree that is no deeper than it must be."""
    half = math.ceil(len(nodes) / 2)
    return nodes[0] if len(nodes) == 1 else Node("max", "int", (_largest(nodes[:half]), _largest(nodes[half:])))
