"""This module reads a variant's tunables, rules and workspaces. `launch_reader` reads its launches."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from kernelctl.errors import InputError
from kernelctl.spec.document import DocMapping, DocValue
from kernelctl.spec.expr.parser import SymbolTable
from kernelctl.spec.expr.tree import CLUSTERS, TARGET, Expr, Node, Value
from kernelctl.spec.expr.vector_eval import MAX_COMBINATIONS, passing_combinations
from kernelctl.spec.manifest.interface import (
    COST_NAMES,
    DEVICE_NAMES,
    KernelInterface,
    claim_name,
    read_rules,
    read_values,
)
from kernelctl.spec.manifest.launch_reader import LAUNCH_KEYS, LaunchReader
from kernelctl.spec.manifest.model import (
    COMPILERS,
    RESIDENT_BLOCKS,
    Arg,
    MapArg,
    Param,
    ParamScope,
    ScalarArg,
    Summation,
    Variant,
    Workspace,
    WorkspaceKind,
    flat_args,
)
from kernelctl.spec.target import all_targets, find_target, targets

_SCOPES: tuple[ParamScope, ...] = ("macro", "constexpr", "template", "runtime")
_WORKSPACE_KINDS: tuple[WorkspaceKind, ...] = ("scratch", "zeroed", "self_resetting")
_BUILD_KEYS = ["compiler", "include", "flags", "defines"]
VARIANT_KEYS = [
    *["targets", "params", "default", "fast", "let", "require", "consider", "cost", "tensor_maps", "workspaces"],
    *["extends", "summation", "launches", *LAUNCH_KEYS, *_BUILD_KEYS],
]


def read_variant(name: str, item: DocValue, interface: KernelInterface) -> Variant:
    """Return one entry of `variants`."""
    with _naming_user(item):
        variant = _VariantReader(item.fields(optional=VARIANT_KEYS), interface, interface.tensors).variant(name)
    return replace(variant, partial_sums={key: each.rows for key, each in interface.tensors.items() if each.rows})


def read_params(item: DocValue) -> dict[str, Param]:
    """Return the params of one entry of `variants`."""
    with _naming_user(item):
        return {name: _param(each) for name, each in item.fields(optional=VARIANT_KEYS)["params"].named().items()}


def read_reference(item: DocValue, interface: KernelInterface) -> Variant:
    """Return a CUDA reference. For each output it may also take `marks(...)`, `scale(...)` and `before(...)`."""
    outputs = [name for name, tensor in interface.tensors.items() if tensor.role != "in"]
    buffers = [*interface.tensors, *(f"{part}({name})" for name in outputs for part in ("marks", "scale", "before"))]
    fields = item.fields(optional=["extends", "let", "launches", "workspaces", *LAUNCH_KEYS, *_BUILD_KEYS])
    with _naming_user(item):
        return _VariantReader(fields, interface, buffers).variant("reference")


@contextmanager
def _naming_user(variant: DocValue) -> Iterator[None]:
    """Add the variant to an error in something that it inherits or shares, which may be right for its other users."""
    try:
        yield
    except InputError as error:
        if str(error).startswith((f"{variant.place}.", f"{variant.place}:")):
            raise
        raise InputError(f"{error} (as used by {variant.path})") from None


class _VariantReader:
    def __init__(self, fields: DocMapping, interface: KernelInterface, buffers: Collection[str]) -> None:
        self.fields, self.interface = fields, interface
        self.names = names = SymbolTable(interface.names)
        taken = set(interface.taken)
        self.params = {claim_name(name, item, taken): _param(item) for name, item in fields["params"].named().items()}
        for name, param in self.params.items():
            names.declare(name, param.values)
        for name in (*DEVICE_NAMES, CLUSTERS):
            names.declare(name)
        if "target" not in names:  # a kernel's own use of the name comes first
            names.declare("target", list(all_targets()), variable=TARGET)
        if "resident_blocks" not in names and "resident_blocks" not in fields["let"].named():
            names.declare("resident_blocks", variable=RESIDENT_BLOCKS)
        if "launches" not in fields:
            names.define("resident_clusters", self._resident_clusters)
        lets = {claim_name(name, item, taken): item for name, item in fields["let"].named().items()}
        for name, item in lets.items():
            names.define(name, partial(self._let, item))
        for name in COST_NAMES:
            names.declare(name, [0] if name in ("occupancy", "blocks") else [0.0])
        for name in lets:
            names.resolve(name)
        self.workspaces = {
            claim_name(name, item, taken): self._workspace(item) for name, item in fields["workspaces"].named().items()
        }
        self.launch_reader = LaunchReader(fields, interface, names, self.params, buffers, self.workspaces, taken)

    def variant(self, name: str) -> Variant:
        fields = self.fields
        variant = Variant(
            name=name,
            targets=tuple(name for item in fields["targets"].elements() for name in _targets(item)) or tuple(targets()),
            launches=self.launch_reader.launches(),
            include=tuple(self.interface.path(item, folder=True) for item in fields["include"].elements()),
            flags=tuple(item.text() for item in fields["flags"].elements()),
            defines={name: self._define(item) for name, item in fields["defines"].named().items()},
            params=self.params,
            default=self._default(),
            fast=self._fast() if "fast" in fields else None,
            require=read_rules(fields["require"], self.names),
            consider=read_rules(fields["consider"], self.names),
            workspaces=self.workspaces,
            cost=self.names.parse(fields["cost"], "int", "real") if "cost" in fields else None,
            summation=self._summation(name) if "summation" in fields else None,
            compiler=fields["compiler"].choice(COMPILERS, "compiler") if "compiler" in fields else COMPILERS[0],
        )
        for expr in _launch_expressions(variant):
            if used := expr.node.variables.intersection(COST_NAMES):
                raise fields.parent.error(f"in `{expr.text}`: only `cost` can use {min(used)}")
        for expr in [*_before_residency(variant), *filter(None, [variant.cost])]:
            if RESIDENT_BLOCKS in expr.node.variables:
                raise fields.parent.error(
                    f"in `{expr.text}`: only `grid`, `args` and `workspaces` can use resident_blocks"
                )
        self._check_size(variant)
        is_used = any(RESIDENT_BLOCKS in expr.node.variables for expr in _launch_expressions(variant))
        return replace(variant, uses_resident_blocks=is_used)

    def _check_size(self, variant: Variant) -> None:
        """Refuse a variant if the rules on its params alone leave too many combinations to hold."""
        axes = {name: param.values for name, param in variant.params.items()}
        if math.prod(map(len, axes.values())) > MAX_COMBINATIONS:
            conditions = [rule.condition.node for rule in variant.require]
            try:
                passing_combinations(axes, [each for each in conditions if each.variables <= axes.keys()], {})
            except InputError as error:
                raise self.fields["params"].error(str(error)) from None

    def _let(self, item: DocValue) -> Node:
        return self.names.parse(item, "int", "real", "name").node

    def _resident_clusters(self) -> Node:
        size = " * ".join(f"({extent.text})" for extent in self.names.parse_list(self.fields["cluster"])) or "1"
        return self.names.parse(self.fields["cluster"].holding(f"resident_clusters({size})")).node

    def _default(self) -> dict[str, Value]:
        """Return the default config. A param that `default` leaves out takes its first value."""
        given = self.fields["default"].fields(optional=self.params, what="parameter")
        return {
            name: given[name].choice(param.values) if name in given else param.values[0]
            for name, param in self.params.items()
        }

    def _fast(self) -> dict[str, tuple[Value, ...]]:
        given = self.fields["fast"].fields(optional=self.params, what="parameter")
        return {
            name: tuple(v.choice(self.params[name].values) for v in item.elements()) for name, item in given.items()
        }

    def _summation(self, variant: str) -> Summation:
        fields = self.fields["summation"].fields(optional=["family", "params", "when"])
        when = self.names.parse(fields["when"]) if "when" in fields else None
        if when and (others := when.node.variables - self.params.keys()):
            raise fields["when"].error(f"it can use only params, and {min(others)} is none")
        params = tuple(item.choice(self.params, "parameter") for item in fields["params"].elements())
        return Summation(fields["family"].identifier() if "family" in fields else variant, params, when)

    def _workspace(self, item: DocValue) -> Workspace:
        fields = item.fields(["kind", "bytes"])
        return Workspace(fields["kind"].choice(_WORKSPACE_KINDS, "kind"), self.names.parse(fields["bytes"]))

    def _define(self, item: DocValue) -> str | Expr:
        if isinstance(item.value, dict):
            value = self.names.parse(item.fields(["value"])["value"], "int", "real", "name")
            if late := value.node.variables.difference(self.interface.compile_time(self.params)):
                raise item.error(f"a macro can use only compile-time values, and {min(late)} is not one")
            return value
        if isinstance(item.value, list):
            raise item.expected("a number, text or {value: EXPRESSION}")
        return "1" if item.value is None else str(int(item.value) if isinstance(item.value, bool) else item.value)


def _arg_expressions(args: tuple[Arg, ...]) -> list[Expr]:
    found: list[Expr] = []
    for arg in flat_args(args):
        if isinstance(arg, MapArg):
            found += [*arg.box, arg.swizzle, *arg.shape, *arg.strides]
        elif isinstance(arg, ScalarArg) and isinstance(arg.value, Expr):
            found.append(arg.value)
    return found


def _before_residency(variant: Variant) -> list[Expr]:
    """Return the expressions that are evaluated before it is known how many blocks are resident."""
    found = [rule.condition for rule in (*variant.require, *variant.consider)]
    for launch in variant.launches:
        found += [*launch.block, *launch.cluster, launch.shared, *filter(None, [launch.when])]
    return found


def _launch_expressions(variant: Variant) -> list[Expr]:
    found = [*_before_residency(variant), *(workspace.size for workspace in variant.workspaces.values())]
    for launch in variant.launches:
        found += [*launch.grid, *_arg_expressions(launch.args)]
    return found


def _param(item: DocValue) -> Param:
    if not isinstance(item.value, dict):
        return Param(read_values(item), "macro")
    fields = item.fields(["values"], ["scope"])
    return Param(
        read_values(fields["values"]), fields["scope"].choice(_SCOPES, "scope") if "scope" in fields else "macro"
    )


def _targets(item: DocValue) -> list[str]:
    """Return the target that is named, all of a vendor's, or for `sm80+` that one and its vendor's later ones."""
    of_vendor = [name for name, target in all_targets().items() if target.vendor == str(item.value).lower()]
    try:
        if of_vendor:
            return of_vendor
        first = find_target(str(item.value).removesuffix("+"))
    except InputError as error:
        raise item.error(str(error)) from None
    names = [name for name, target in all_targets().items() if target.vendor == first.vendor]
    return names[names.index(first.name) :] if str(item.value).endswith("+") else [first.name]
