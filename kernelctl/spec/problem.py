"""This module reads problems, and derives their tensors' layouts and the variables that expressions see."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue
from kernelctl.spec.dtypes import DTYPES, DType
from kernelctl.spec.expr.parser import align_variable, stride_variable
from kernelctl.spec.expr.tree import Scope, Undefined, integers
from kernelctl.spec.manifest.model import Manifest, Problem, Rule, Tensor, describe
from kernelctl.spec.target import GpuModel, all_targets

FULL_ALIGNMENT = 256  # what allocators give, and the most that align() reports
MAX_KEYS_SHOWN = 7


@dataclass(frozen=True)
class Layout:
    """This is how a tensor lies in memory: its element type, shape, strides and alignment."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    align: int = FULL_ALIGNMENT

    @property
    def count(self) -> int:
        """Return the number of elements."""
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Return the number of elements from the first to the last, including any padding between them."""
        return self.count and 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return self.span * self.dtype.size


@dataclass(frozen=True, eq=False)
class Case:
    """This is a problem with its tensors' layouts and a GPU model: all that decides whether a config is legal."""

    manifest: Manifest
    problem: Problem
    layouts: Mapping[str, Layout]
    gpu: GpuModel
    padding: Mapping[str, int] = field(default_factory=dict)  # the elements that the tuner has added to tensors' rows

    @staticmethod
    def nominal(manifest: Manifest, problem: Problem, gpu: GpuModel) -> "Case":
        """Return the case whose tensors have the layouts that the tuner gives them."""
        return Case(manifest, problem, nominal_layouts(manifest, problem), gpu)

    @cached_property
    def scope(self) -> Scope:
        """Return the variables that expressions see: the problem, the GPU, and each tensor's alignment and strides."""
        scope = {**self.problem, **self.gpu.scope()}
        for name, tensor in self.manifest.tensors.items():
            layout = self.layouts.get(name)
            scope[align_variable(name)] = layout.align if layout else FULL_ALIGNMENT
            for axis in range(len(tensor.shape)):
                scope[stride_variable(name, axis)] = layout.strides[axis] if layout else 0
        return scope

    @property
    def outputs(self) -> list[str]:
        """Return the names of the tensors that the kernel writes."""
        return [name for name in self.layouts if self.manifest.tensors[name].role != "in"]

    @property
    def nbytes(self) -> int:
        """Return the memory that all the tensors take together."""
        return sum(layout.nbytes for layout in self.layouts.values())

    @property
    def is_empty(self) -> bool:
        """Return whether every output is empty, in which case nothing is launched."""
        return not any(self.layouts[name].count for name in self.outputs)

    def work(self) -> tuple[float | None, float | None]:
        """Return the flops and the bytes of one call. Each is None if the manifest does not state it."""
        flops, nbytes = self.manifest.flops, self.manifest.bytes
        try:
            return flops(dict(self.problem)) if flops else None, nbytes(dict(self.problem)) if nbytes else None
        except Undefined as error:
            raise InputError(f"{self}: work: {error}") from None

    def rates(self) -> dict[str, float]:
        """Return the GPU's `bandwidth` in bytes per µs and one SM's `tensor_rate` in flops per µs, for `cost`."""
        target = all_targets()[self.gpu.target]
        bits = 8 * min(layout.dtype.size for layout in self.layouts.values())
        tensor_rate = float(target.flops_per_clock[f"bits{bits}"] * target.clock_mhz)
        return {"bandwidth": target.bandwidth_gbs * 1e3, "tensor_rate": tensor_rate}

    def check_contract(self) -> None:
        """Raise InputError if the case breaks one of the manifest's top-level `require` rules."""
        if reason := broken_rule(self.manifest.require, self.scope):
            raise InputError(f"{self}: {reason}")

    def __str__(self) -> str:
        """Return the kernel's name and the problem. If there are many keys, those at their default are left out."""
        keys, scope = self.manifest.problem, dict(self.problem)
        shown = dict(self.problem)
        for name, key in keys.items() if len(keys) > MAX_KEYS_SHOWN else ():
            with suppress(Undefined, TypeError):  # in a message, a size may be the text of a range
                if key.default and key.default(scope) == scope[name]:
                    del shown[name]
        return f"{self.manifest.name} {describe(shown)}".rstrip()


def broken_rule(rules: tuple[Rule, ...], scope: Scope) -> str | None:
    """Return the message of the first rule that fails or cannot be evaluated, or None if all hold."""
    try:
        for rule in rules:
            if not rule.condition(scope):
                return rule.message
    except Undefined as error:
        return str(error)
    return None


def read_problem(manifest: Manifest, item: DocValue) -> dict[str, int | str]:
    """Return the problem that `item` describes, with every key in the manifest's order and defaults filled in."""
    required = [name for name, key in manifest.problem.items() if key.default is None]
    given = item.fields(required, [name for name in manifest.problem if name not in required], "problem key")
    problem: dict[str, int | str] = {}
    for name, key in manifest.problem.items():
        if name not in given and key.default is not None:
            try:
                value = key.default(dict(problem))
                problem[name] = int(value) if isinstance(value, bool) else value
            except Undefined as error:
                raise item.error(f"the default of {name}: {error}") from None
        else:
            problem[name] = given[name].choice(key.choices) if key.choices else given[name].integer()
    return problem


def nominal_layouts(manifest: Manifest, problem: Problem) -> dict[str, Layout]:
    """Return the layout that the tuner gives each tensor that exists for this problem."""
    scope = dict(problem)
    layouts = {}
    for name, tensor in manifest.tensors.items():
        try:
            if tensor.when is None or tensor.when(scope):
                layouts[name] = _nominal_layout(tensor, scope)
        except Undefined as error:
            raise InputError(f"{manifest.name} {describe(problem)}: tensor {name}: {error}") from None
    return layouts


def _nominal_layout(tensor: Tensor, scope: Scope) -> Layout:
    shape = integers(tensor.shape, scope)
    strides: list[int] = []
    dense = 1
    for extent, stride in reversed(list(zip(shape, tensor.strides, strict=True))):
        strides.insert(0, int(stride.nominal(scope)) if stride.nominal else dense)
        dense = max(dense, strides[0] * extent)
    if min((*shape, *strides), default=0) < 0:
        raise Undefined("an extent or a stride is negative")
    return Layout(DTYPES[tensor.dtype(scope)], shape, tuple(strides))
