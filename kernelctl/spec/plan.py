"""This module evaluates a config for a case. The result is a plan: what to compile, and exactly how to launch it."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from kernelctl.files import digest
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import Scope, Undefined, Value, integers, round_up
from kernelctl.spec.manifest.model import (
    COMPILERS,
    PLACEHOLDER,
    PROMOTIONS,
    RESIDENT_BLOCKS,
    Arg,
    Candidate,
    Launch,
    Manifest,
    MapArg,
    PointerArg,
    Problem,
    ScalarArg,
    StructArg,
    Variant,
    type_size_variable,
)
from kernelctl.spec.problem import FULL_ALIGNMENT, Case, broken_rule
from kernelctl.spec.scalar_types import FLOAT_TYPES, INTEGER_RANGES
from kernelctl.spec.target import MAX_CLUSTER, all_targets

# Every workspace begins with this many bytes for self-resetting regions, and nothing else is ever put there. So one
# workspace, zeroed once, serves every kernel on a stream.
COUNTER_BYTES = 64 << 10

MAX_GRID = ((1 << 31) - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
_MAP_TYPES = {dtype: name for name, dtype in reversed(DTYPES.items())}  # each by its first name
CONSTEXPR = "constexpr auto "  # begins those of a unit's defines that are constants, and not macros


class IllegalConfig(Exception):
    """This config cannot run this case."""


@dataclass(frozen=True)
class CompileUnit:
    """A `CompileUnit` describes one run of the compiler."""

    folder: Path
    source: str
    entry: str
    target: str
    defines: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()
    structs: tuple[tuple[int, StructArg], ...] = ()  # the entry's parameters whose layout the compiler checks
    compiler: str = COMPILERS[0]
    sized_types: tuple[str, ...] = ()  # the C++ types whose sizes the compiler puts into the cubin
    tunables: tuple[str, ...] = ()  # the defines that are params or compile-time choices, which libraries must not see
    in_entry: tuple[str, ...] = ()  # the names whose values `entry` holds

    @property
    def label(self) -> str:
        """Return text that tells apart the units of one kernel, wherever its folder is."""
        parts = [self.target, self.source, self.entry, self.defines, self.flags, self.include]
        parts += [self.sized_types] if self.sized_types else []
        return json.dumps(parts if self.compiler == COMPILERS[0] else [*parts, self.compiler])


class Pointer(NamedTuple):
    buffer: str


class Number(NamedTuple):
    type: str
    value: int | float | str  # text is the name of a run-time scalar


class TensorMap(NamedTuple):
    tensor: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    promotion: int = PROMOTIONS[-1]


class Struct(NamedTuple):
    fields: tuple["Operand", ...]
    alignment: int = 1


Operand = Pointer | Number | TensorMap | Struct


class Region(NamedTuple):
    """A `Region` is a part of the workspace."""

    name: str
    kind: str
    offset: int
    size: int


@dataclass(frozen=True)
class PlannedLaunch:
    """A `PlannedLaunch` is one launch, with everything known but the buffers' addresses and the run-time scalars."""

    unit: CompileUnit
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]
    shared: int
    args: tuple[Operand, ...]
    constants: tuple[tuple[str, str, int], ...]  # symbol, tensor, bytes
    pdl: bool
    cooperative: bool = False

    @property
    def threads(self) -> int:
        return math.prod(self.block)


class UnusedRows(NamedTuple):
    """`UnusedRows` are the bytes of an output of partial sums that a config does not write, and that a call zeroes."""

    tensor: str
    offset: int
    size: int


class CubinFacts(NamedTuple):
    """`CubinFacts` holds what a plan may need to know of one launch's compiled kernel."""

    type_sizes: Sequence[int]
    blocks_per_sm: Callable[[int, int], int]  # from a block's threads and its dynamic shared bytes


@dataclass(frozen=True)
class Plan:
    """A `Plan` is a config's launches for one case, and the workspace that they need.

    If those depend on the cubins, the first plan is a draft that says what to compile. It assumes one block per SM and
    no shared memory for C++ types. `compiler.occupancy.final_plan` makes the plan to launch from it.
    """

    steps: tuple[PlannedLaunch, ...]
    regions: tuple[Region, ...]
    unused_rows: tuple[UnusedRows, ...] = ()
    draft_of: tuple[Case, Candidate] | None = field(default=None, compare=False, repr=False)

    @cached_property
    def workspace_bytes(self) -> int:
        return max((max(COUNTER_BYTES, region.offset + region.size) for region in self.regions), default=0)

    @cached_property
    def hash(self) -> str:
        """Return a hash of the launches. Tables store it, so what goes into it is part of their format."""
        steps = [[s.grid, s.block, s.cluster, s.shared, _hashed(s.args), s.constants, s.pdl] for s in self.steps]
        steps = [
            [*row, "cooperative"] if step.cooperative else row for row, step in zip(steps, self.steps, strict=True)
        ]
        return digest(json.dumps([steps, self.regions, *self.unused_rows]))[:16]


def _hashed(args: tuple[Operand, ...]) -> list[Any]:
    """Return the arguments as lists. A field at its default is left out, so that adding one changes no hash."""
    return [
        [_hashed(arg.fields), *([arg.alignment] if arg.alignment > 1 else [])]
        if isinstance(arg, Struct)
        else [value for name, value in arg._asdict().items() if (name, value) not in arg._field_defaults.items()]
        for arg in args
    ]


def make_plan(case: Case, candidate: Candidate, facts: Mapping[CompileUnit, CubinFacts] | None = None) -> Plan:
    """Return a config's plan for a case, or raise IllegalConfig with the reason why it cannot run there.

    Without `facts`, the plan of a variant that needs them is a draft.
    """
    variant = candidate.variant
    if case.gpu.target not in variant.targets:
        raise IllegalConfig(
            f"the variant {variant.name} builds for {', '.join(variant.targets)}, not {case.gpu.target}"
        )
    scope = {**case.scope, **candidate.config}
    if reason := broken_rule(variant.require, scope):
        raise IllegalConfig(reason)
    try:
        units = units_of(case.manifest, candidate, case.problem, case.gpu.target)
        running = [
            (launch, unit, _shared_bytes(launch, scope, facts[unit] if facts else None))
            for launch, unit in zip(variant.launches, units, strict=True)
            if launch.when is None or launch.when(scope)
        ]
        if not running:
            raise IllegalConfig("no launch's condition holds")
        if variant.uses_resident_blocks:
            counts = [
                facts[unit].blocks_per_sm(math.prod(integers(launch.block, scope)), shared)
                for launch, unit, shared in running
                if facts and launch in variant.resident_launches
            ]
            # A launch that does not fit at all is refused later, with the reason.
            scope[RESIDENT_BLOCKS] = case.gpu.sms * max(min(counts, default=1), 1)
        steps = tuple([_step(launch, unit, shared, case, scope) for launch, unit, shared in running])
        draft_of = (case, candidate) if variant.needs_cubins and not facts else None
        return Plan(steps, _regions(candidate, scope), tuple(_unused_rows(variant, case, scope)), draft_of)
    except Undefined as error:
        raise IllegalConfig(str(error)) from None


def units_of(manifest: Manifest, candidate: Candidate, problem: Problem, target: str) -> list[CompileUnit]:
    """Return a unit for each of the variant's launches. Only the problem's compile-time choices matter."""
    variant = candidate.variant
    choices = manifest.choices_of(problem)
    macros = {name: value for name, value in candidate.config.items() if variant.params[name].scope == "macro"}
    values = {**choices, **candidate.config}
    constants = [f"{CONSTEXPR}{name}={values[name]}" for name, p in variant.params.items() if p.scope == "constexpr"]
    tuned = _macros({**choices, **macros})
    defines = (*_defines(variant, values), *tuned, *constants)
    tunables = tuple(define.partition("=")[0].removeprefix(CONSTEXPR) for define in (*tuned, *constants))
    build = (target, defines, variant.flags, variant.include, manifest.headers)

    def filled(text: str) -> str:
        return PLACEHOLDER.sub(lambda found: str(values[found[1]]), text)

    def unit(launch: Launch) -> CompileUnit:
        checks = (launch.named_structs, variant.compiler, tuple(map(filled, launch.sized_types)))
        tuning = (tunables, launch.placeholders)
        return CompileUnit(manifest.folder, launch.source, filled(launch.entry), *build, *checks, *tuning)

    return [unit(launch) for launch in variant.launches]


def _defines(variant: Variant, values: Mapping[str, Value]) -> Iterator[str]:
    """Yield the variant's defines. One whose expression has no value is left undefined."""
    for name, value in variant.defines.items():
        with suppress(Undefined):
            found = value if isinstance(value, str) else value(dict(values))
            yield f"{name}={int(found) if isinstance(found, bool) else found}"


def _macros(values: Mapping[str, Value]) -> list[str]:
    """Return the values as macros. The preprocessor cannot compare names, so `dtype=f16` adds `dtype_f16=1`."""
    flags = [f"{name}_{value}=1" for name, value in values.items() if isinstance(value, str) and value.isidentifier()]
    return [f"{name}={value}" for name, value in values.items()] + flags


def _shared_bytes(launch: Launch, scope: Scope, facts: CubinFacts | None) -> int:
    if not launch.sized_types:
        return int(launch.shared(scope))
    if facts is None:
        return 0
    return int(launch.shared(scope | {type_size_variable(index): size for index, size in enumerate(facts.type_sizes)}))


def _step(launch: Launch, unit: CompileUnit, shared: int, case: Case, scope: Scope) -> PlannedLaunch:
    grid, block, cluster = (integers(extents, scope) for extents in (launch.grid, launch.block, launch.cluster))
    if not all(1 <= n <= limit for n, limit in zip(block, MAX_BLOCK, strict=True)) or math.prod(block) > MAX_THREADS:
        raise IllegalConfig(f"a block of {_by(block)} threads is outside the limits ({MAX_THREADS} threads, 64 in z)")
    if not 0 <= shared <= case.gpu.max_shared:
        raise IllegalConfig(f"{shared} bytes of shared memory are outside the limit of {case.gpu.max_shared}")
    size = math.prod(cluster)
    if min(cluster) < 1 or size > min(MAX_CLUSTER, len(case.gpu.clusters)) or not case.gpu.clusters[size - 1]:
        raise IllegalConfig(f"a cluster of {_by(cluster)} blocks does not fit this GPU")
    if not all(1 <= n <= limit for n, limit in zip(grid, MAX_GRID, strict=True)):
        raise IllegalConfig(f"a grid of {_by(grid)} blocks is outside the limits ({_by(MAX_GRID)})")
    if any(n % extent for n, extent in zip(grid, cluster, strict=True)):
        raise IllegalConfig(f"a grid of {_by(grid)} blocks is not made of whole {_by(cluster)} clusters")
    target = all_targets()[unit.target]
    if launch.cooperative:
        if size > 1:
            raise IllegalConfig("a cooperative launch cannot have clusters")
        per_sm = min(target.blocks_per_sm, target.threads_per_sm // math.prod(block))
        if reason := not_resident(grid, case.gpu.sms * per_sm):
            raise IllegalConfig(reason)
    args = tuple([_operand(arg, case, scope) for arg in launch.args])
    constants = tuple(
        (symbol, t, case.layouts[t].nbytes) for symbol, t in launch.constants.items() if t in case.layouts
    )
    return PlannedLaunch(
        unit, grid, block, cluster, shared, args, constants, launch.pdl and target.pdl, launch.cooperative
    )


def not_resident(grid: tuple[int, ...], resident: int) -> str | None:
    """Return why a cooperative launch of a grid is too large, given how many blocks fit at once, or None."""
    if math.prod(grid) <= resident:
        return None
    return (
        f"a cooperative grid of {_by(grid)} blocks is over the {resident} that fit at once; limit it to resident_blocks"
    )


def _operand(arg: Arg, case: Case, scope: Scope) -> Operand:
    if isinstance(arg, PointerArg):
        return Pointer(arg.buffer)
    if isinstance(arg, MapArg):
        return _tensor_map(arg, case, scope)
    if not isinstance(arg, ScalarArg):
        return Struct(tuple(_operand(member, case, scope) for member in arg.fields), arg.alignment)
    if isinstance(arg.value, str):
        return Number(arg.type, arg.value)
    value: Any = arg.value(scope)
    if arg.type in FLOAT_TYPES:
        return Number(arg.type, float(value))
    if arg.type in INTEGER_RANGES and int(value) not in INTEGER_RANGES[arg.type]:
        raise IllegalConfig(f"{arg.value.text} = {value} does not fit {arg.type}")
    return Number(arg.type, int(bool(value) if arg.type == "bool" else value))


def _tensor_map(arg: MapArg, case: Case, scope: Scope) -> TensorMap:
    layout = case.layouts.get(arg.tensor)
    if layout is None and arg.tensor in case.manifest.tensors:
        return TensorMap(arg.tensor, "u8", (), (), (), 0)  # passed as zeros
    shape, strides, box = (integers(exprs, scope) for exprs in (arg.shape, arg.strides, arg.box))
    dtype = _MAP_TYPES[DTYPES[arg.dtype(scope)]]
    tensor_map = TensorMap(arg.tensor, dtype, shape, strides, box, int(arg.swizzle(scope)), arg.promotion)
    if layout and layout.align < 16:
        raise IllegalConfig(f"TMA needs {arg.tensor} to be 16-byte aligned")
    if fault := _map_fault(tensor_map):
        raise IllegalConfig(f"TMA needs {fault} ({arg.tensor} is {_by(shape)} with strides {strides}, box {_by(box)})")
    return tensor_map


def _map_fault(tensor_map: TensorMap) -> str | None:
    """Return the rule of cuTensorMapEncodeTiled that the map breaks, if any."""
    _, dtype, shape, strides, box, swizzle, _ = tensor_map
    size = DTYPES[dtype].size
    if size > 8:
        return "elements of at most 8 bytes"
    if not all(1 <= n <= 1 << 32 for n in shape):
        return "extents from 1 to 2^32"
    if strides[-1] != 1 or not all(0 <= s * size < 1 << 40 and s * size % 16 == 0 for s in strides[:-1]):
        return "dense rows that are a multiple of 16 bytes apart"
    if not all(1 <= n <= 256 for n in box) or box[-1] * size % 16:
        return "box extents from 1 to 256, the last a multiple of 16 bytes"
    if swizzle not in (0, 32, 64, 128) or 0 < swizzle < box[-1] * size:
        return "a swizzle of 0, 32, 64 or 128 bytes that covers the box's rows"
    return None


def _regions(candidate: Candidate, scope: Scope) -> tuple[Region, ...]:
    regions = []
    ends = {True: 0, False: COUNTER_BYTES}
    for name, workspace in candidate.variant.workspaces.items():
        size = int(workspace.size(scope))
        if not 0 <= size < 1 << 48:
            raise IllegalConfig(f"the workspace {name} cannot have {size} bytes")
        if size:
            resets = workspace.kind == "self_resetting"
            regions.append(Region(name, workspace.kind, ends[resets], size))
            ends[resets] += round_up(size, FULL_ALIGNMENT)
    if ends[True] > COUNTER_BYTES:
        raise IllegalConfig(f"self-resetting workspaces of {ends[True]} bytes are over the limit of {COUNTER_BYTES}")
    return tuple(regions)


def _unused_rows(variant: Variant, case: Case, scope: Scope) -> Iterator[UnusedRows]:
    for name, rows in variant.partial_sums.items():
        if layout := case.layouts.get(name):
            if (count := int(rows(scope))) < 0:
                raise IllegalConfig(f"{name} cannot have {count} rows")
            if (written := count * layout.strides[0] * layout.dtype.size) < layout.nbytes:
                yield UnusedRows(name, written, layout.nbytes - written)


def _by(extents: tuple[int, ...]) -> str:
    return "x".join(map(str, extents))
