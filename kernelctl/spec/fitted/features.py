"""This module derives from a manifest the numbers that a config's time is predicted from.

They are the problem's sizes and work, each launch's blocks and waves, how full each tile and wave is, the variant's
`cost`, and the `let`s that its cost and grids are made of. The engine knows nothing of what any of them means.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelctl.files import digest
from kernelctl.spec.expr.tree import CLUSTERS, TARGET, Node, Scope, constant
from kernelctl.spec.fitted.program import Program
from kernelctl.spec.manifest.model import Candidate, Manifest, Variant
from kernelctl.spec.problem import Case

FEATURES = 32  # of each variant, padded with constants
MAX_FILLS, MAX_LAUNCHES = 6, 2
LAUNCH_US = 2.0  # about the least time that any call takes
ROUNDEST = 128  # a size that is a multiple of more than this counts as no rounder
LEAST_VALUE = 1 / 16  # is added before a feature's logarithm is taken, since it may be zero
MOST_VALUE = 1e30
LEGAL, CONSIDERED = 1, 2  # a config's standing at a problem, which is 0 if it is illegal
RIVAL_SHARE = 0.9  # a config that is only legal contends if its prior is under this share of every considered one's

Floats = NDArray[np.float64]


class ConfigFeatures(NamedTuple):
    """`ConfigFeatures` has a column for each of some configs, at one problem."""

    standing: Floats
    priors: Floats  # rough times in microseconds, which the network corrects
    logs: Floats  # the logarithms of the features, one to a row, the prior first


def contenders(standing: Floats, priors: Floats) -> NDArray[np.bool_]:
    """Return which configs are worth scoring. A few configs may leave `consider` with none that is any good."""
    least = priors[standing == CONSIDERED].min(initial=np.inf)
    return np.asarray((standing == CONSIDERED) | ((standing == LEGAL) & (priors < RIVAL_SHARE * least)))


class VariantFeatures:
    """`VariantFeatures` computes the features of some configs of one variant, and which of them suit a problem."""

    def __init__(self, example: Case, configs: Sequence[Candidate], occupancies: Sequence[int]) -> None:
        """`example` is any case that has the compile-time choices and the target that the features are for."""
        manifest, variant = example.manifest, configs[0].variant
        constants = {**manifest.choices_of(example.problem), TARGET: example.gpu.target, **example.rates()}
        columns = {name: [config.config[name] for config in configs] for name in variant.params}
        self.count, self.program = len(configs), Program(constants, {**columns, "occupancy": occupancies})
        # Rules about strides and alignment are left to the plan. So the choice is the same for any real tensors.
        known = {*manifest.problem, *variant.params, "sms", "max_shared", TARGET, CLUSTERS}
        require, consider = (
            _all(rule.condition.node for rule in rules if rule.condition.node.variables <= known)
            for rules in (variant.require, variant.consider)
        )
        is_default = _all(_op("eq", _var(name), constant(value)) for name, value in variant.default.items())
        if_legal = _op("if", _op("or", consider, is_default), constant(CONSIDERED), constant(LEGAL))
        self.standing = self.program.add(_op("if", require, if_legal, constant(0)))
        self.outputs = [self.program.add(node) for node in feature_nodes(manifest, variant)]
        self._rows = np.array([self.standing, *self.outputs])

    def __call__(self, scope: Scope) -> ConfigFeatures:
        rows = self.program.run(scope, self._rows)
        values = np.fmin(np.fmax(rows[1:], 0), MOST_VALUE)
        return ConfigFeatures(rows[0], values[0], np.log2(values + LEAST_VALUE))


def feature_nodes(manifest: Manifest, variant: Variant) -> list[Node]:
    """Return a variant's features as expressions, with the prior first."""
    sms = _var("sms")
    grids = [_product(extent.node for extent in launch.grid) for launch in variant.launches]
    first_grid = grids[-1]
    for launch, grid in zip(variant.launches[-2::-1], grids[-2::-1], strict=True):
        first_grid = _op("if", launch.when.node, grid, first_grid) if launch.when else grid
    memory_us = _op("div", _bytes(manifest), _var("bandwidth"))
    math_us = _op("div", manifest.flops.node if manifest.flops else constant(0), _op("mul", sms, _var("tensor_rate")))
    floor_us = _op("add", constant(LAUNCH_US), _op("add", memory_us, math_us))
    cost = _with_blocks(variant.cost.node, first_grid, {}) if variant.cost else None
    prior = cost or floor_us

    features = [prior, _op("div", prior, floor_us), _op("div", math_us, floor_us), _op("div", memory_us, floor_us)]
    features += map(_var, manifest.lookup_sizes)
    for blocks in grids[-MAX_LAUNCHES:] if cost is None else [first_grid]:
        features += [blocks, _fill(blocks, sms), _fill(blocks, _op("mul", sms, _var("occupancy")))]
    sizes, params = set(manifest.sizes), {*variant.params, "occupancy"}
    parts = [node for node in _breadth_first([prior, *grids]) if node.variables & sizes and node.variables & params]
    fills = (_fill(*node.args) for node in parts if node.op in ("cdiv", "round_up"))
    features += islice({node.digest: node for node in fills}.values(), MAX_FILLS)
    for size in map(_var, manifest.lookup_sizes):
        features.append(_op("min", _op("bitand", size, _op("sub", constant(0), size)), constant(ROUNDEST)))
    # A real number is taken to be a part of the cost, so it is given as a share of that.
    features += (_op("div", node, prior) if node.kind == "real" else node for node in parts if node.op == "let")
    known = {*manifest.problem, *params, "sms", "max_shared", "bandwidth", "tensor_rate", TARGET, CLUSTERS}
    usable = [node for node in features if node.variables <= known]
    return [*([floor_us] if usable[0] is not prior else []), *usable, *[constant(0)] * FEATURES][:FEATURES]


def features_hash(manifest: Manifest, variants: Iterable[Variant]) -> str:
    """Return a hash of the variants' features. A selector is of no use once it has changed."""
    nodes = [node for variant in variants for node in feature_nodes(manifest, variant)]
    return digest(" ".join(node.digest for node in nodes))[:16]


def _bytes(manifest: Manifest) -> Node:
    """Return the manifest's own count of bytes, or else the size of all its tensors."""
    if manifest.bytes:
        return manifest.bytes.node
    sizes = []
    for tensor in manifest.tensors.values():
        size = _product([_op("sizeof", tensor.dtype.node), *(extent.node for extent in tensor.shape)])
        sizes.append(_op("if", tensor.when.node, size, constant(0)) if tensor.when else size)
    return reduce(lambda a, b: _op("add", a, b), sizes)


def _with_blocks(node: Node, blocks: Node, done: dict[int, Node]) -> Node:
    """Return the expression with the grid's own expression in place of the variable `blocks`."""
    if "blocks" in node.variables and id(node) not in done:
        args = tuple(_with_blocks(arg, blocks, done) for arg in node.args)
        done[id(node)] = blocks if node.op == "var" else Node(node.op, node.kind, args, node.value)
    return done.get(id(node), node)


def _breadth_first(roots: Sequence[Node]) -> Iterator[Node]:
    """Yield each node once, those nearest to a root first."""
    pending, seen = list(roots), set(map(id, roots))
    for node in pending:
        yield node
        for arg in node.args:
            if id(arg) not in seen:
                seen.add(id(arg))
                pending.append(arg)


def _fill(count: Node, unit: Node) -> Node:
    """Return how full `count` leaves the whole units that hold it, from 0 to 1."""
    return _op("div", count, _op("round_up", count, unit))


def _product(factors: Iterable[Node]) -> Node:
    return reduce(lambda a, b: _op("mul", a, b), factors)


def _all(conditions: Iterable[Node]) -> Node:
    return reduce(lambda a, b: _op("and", a, b), conditions, constant(1))


def _var(name: str) -> Node:
    return Node("var", "int", value=name)


def _op(op: str, *args: Node) -> Node:
    return Node(op, "real", args)
