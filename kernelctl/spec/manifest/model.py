"""This module defines `Manifest`: the one description of a kernel that the tuner, Python and C++ all evaluate."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from kernelctl.spec.expr.tree import Expr, Undefined, Value
from kernelctl.spec.target import GpuModel

FORMAT = 2  # of kernel.yaml and its fragments. Format 1 lacks only what `expand` writes out.

Problem = Mapping[str, int | str]
Config = Mapping[str, Value]
Order = tuple[Value, ...]  # of summation: configs with the same one give a row the same bits

Role = Literal["in", "out", "inout"]
ParamScope = Literal["macro", "constexpr", "template", "runtime"]
ScalarKind = Literal["float", "int", "bool"]
WorkspaceKind = Literal["scratch", "zeroed", "self_resetting"]

# Bytes that L2 fetches at a time for TMA, in the driver's order. The last is the default.
PROMOTIONS = (0, 64, 128, 256)
PLACEHOLDER = re.compile(r"\{(\w*)\}")  # in a launch's entry
COMPILERS = ("nvrtc", "nvcc")  # for NVIDIA's targets; the first is the default
UNVERIFIED = "unverified"
RESIDENT_BLOCKS = "resident_blocks()"  # the variable behind `resident_blocks`


def type_size_variable(index: int) -> str:
    """Return the variable behind one of the C++ `sizeof`s in a launch's `shared`."""
    return f"sizeof({index})"


def describe(values: Mapping[str, Value]) -> str:
    """Return a problem or a config as `name=value` pairs."""
    return " ".join(f"{key}={value}" for key, value in values.items())


@dataclass(frozen=True)
class ProblemKey:
    """A `ProblemKey` is one value of a problem: a run-time size, or a compile-time choice when it has `choices`."""

    choices: tuple[int | str, ...] = ()
    default: Expr | None = None  # over the keys before it
    selects: bool = True  # whether lookup tells problems apart by it
    from_strides: Expr | None = None  # how a Python call's tensors show the choice
    borrows: tuple[tuple[int | str, int | str], ...] = ()  # pairs of a choice, and another whose configs suit it


@dataclass(frozen=True)
class Hook:
    """A `Hook` is a Python function that a manifest names as `file.py:function`."""

    file: Path
    function: str


@dataclass(frozen=True)
class Specializer:
    """A `Specializer` is a problem value that is text, and the function that turns it into another manifest."""

    key: str
    hook: Hook


@dataclass(frozen=True)
class Fill:
    """A `Fill` says how the tuner fills a tensor: `normal` (mean, deviation), `range` (low, high) or `permutation`."""

    kind: str
    args: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Stride:
    """A `Stride` is the distance in elements along one axis of a tensor."""

    nominal: Expr | None = None  # None is as in a contiguous tensor
    is_free: bool = False  # callers may pass another


@dataclass(frozen=True)
class Tensor:
    """A `Tensor` is one of the buffers that a caller passes."""

    role: Role
    dtype: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Stride, ...]
    align: int  # bytes; 0 is the element's size
    fill: Fill | Hook | None
    when: Expr | None
    batched: bool = False  # a Python call may leave out the first axis
    may_alias: tuple[str, ...] = ()  # the inputs that a caller may pass again as this output
    inside: tuple[str, Expr] | None = None  # the input in whose memory it is measured, and its offset there
    rows: Expr | None = None  # of partial sums: how many a config writes. `shape` begins with the most that any does.


@dataclass(frozen=True)
class Scalar:
    """A `Scalar` is a run-time number that no config depends on."""

    default: float | None
    test: float  # the value that outputs are checked with
    kind: ScalarKind = "float"
    allowed: range = range(0)  # of an int or a bool: the values that fit every C type that it is passed as


@dataclass(frozen=True)
class Tolerance:
    """A `Tolerance` passes an element if |got - want| <= relative * |want| + of_scale * scale.

    The scale is the root mean square of the whole output, unless the reference gives one per element.
    """

    relative: Expr
    of_scale: Expr


@dataclass(frozen=True)
class Rule:
    """A `Rule` is one condition of `require` or `consider`."""

    condition: Expr
    message: str  # why a config that breaks it is rejected


@dataclass(frozen=True)
class Param:
    """A `Param` is a tunable: its values, and how the source gets the chosen one."""

    values: tuple[Value, ...]
    scope: ParamScope


@dataclass(frozen=True)
class Workspace:
    """A `Workspace` is temporary memory that a call needs beside its tensors."""

    kind: WorkspaceKind
    size: Expr


@dataclass(frozen=True)
class PointerArg:
    """A `PointerArg` passes the address of a buffer."""

    buffer: str  # a tensor or a workspace


@dataclass(frozen=True)
class ScalarArg:
    """A `ScalarArg` passes a number as a C type."""

    type: str
    value: Expr | str  # an expression, or the name of a run-time scalar


@dataclass(frozen=True)
class MapArg:
    """A `MapArg` passes a TMA descriptor. Dimensions run outermost first, like a tensor's."""

    tensor: str  # or a workspace
    dtype: Expr
    box: tuple[Expr, ...]
    swizzle: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    promotion: int


@dataclass(frozen=True)
class StructArg:
    """A `StructArg` passes a struct by value, with C's layout."""

    fields: tuple["Arg", ...]
    names: tuple[str, ...] = ()  # of the members in the source; with them, the compiler checks the layout
    alignment: int = 1  # the least; a vector type such as float4 has more than its members


Arg = PointerArg | ScalarArg | MapArg | StructArg


def flat_args(args: Iterable[Arg]) -> Iterator[PointerArg | ScalarArg | MapArg]:
    """Yield every argument that is not a struct, looking inside those that are."""
    for arg in args:
        yield from flat_args(arg.fields) if isinstance(arg, StructArg) else [arg]


@dataclass(frozen=True)
class Launch:
    """A `Launch` is one kernel launch of a variant, with its sizes still as expressions."""

    source: str  # relative to the kernel's folder
    entry: str  # with {NAME} for template arguments
    grid: tuple[Expr, ...]
    block: tuple[Expr, ...]
    cluster: tuple[Expr, ...]
    shared: Expr
    args: tuple[Arg, ...]
    constants: Mapping[str, str]  # __constant__ symbol to tensor
    pdl: bool
    when: Expr | None
    cooperative: bool = False
    sized_types: tuple[str, ...] = ()  # the C++ types whose sizes `shared` uses, with {NAME} as in `entry`

    @cached_property
    def placeholders(self) -> tuple[str, ...]:
        """Return the names whose values go into the entry."""
        return tuple(PLACEHOLDER.findall(self.entry))

    @cached_property
    def named_structs(self) -> tuple[tuple[int, StructArg], ...]:
        """Return the structs whose members have names, each with its index in `args`."""
        return tuple((index, arg) for index, arg in enumerate(self.args) if isinstance(arg, StructArg) and arg.names)


@dataclass(frozen=True)
class Summation:
    """A `Summation` says what decides the order in which a variant adds."""

    family: str  # shared by the variants that add alike
    params: tuple[str, ...]
    when: Expr | None  # over params; where it fails, the order depends on the batch too


@dataclass(frozen=True, eq=False)
class Variant:
    """A `Variant` is one implementation of a kernel, with its own source, tunables and launches."""

    name: str
    targets: tuple[str, ...]
    launches: tuple[Launch, ...]
    include: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    defines: Mapping[str, str | Expr] = field(default_factory=dict)
    params: Mapping[str, Param] = field(default_factory=dict)
    default: Config = field(default_factory=dict)
    fast: Mapping[str, tuple[Value, ...]] | None = None
    require: tuple[Rule, ...] = ()  # what is legal
    consider: tuple[Rule, ...] = ()  # what, of that, is worth measuring
    workspaces: Mapping[str, Workspace] = field(default_factory=dict)
    cost: Expr | None = None  # estimated microseconds
    summation: Summation | None = None
    compiler: str = COMPILERS[0]
    partial_sums: Mapping[str, Expr] = field(default_factory=dict)  # the rows that it writes of each such output
    uses_resident_blocks: bool = False

    @cached_property
    def resident_launches(self) -> tuple[Launch, ...]:
        """Return the launches that `resident_blocks` describes: the cooperative ones, or all if there are none."""
        return tuple(launch for launch in self.launches if launch.cooperative) or self.launches

    @cached_property
    def needs_cubins(self) -> bool:
        """Return whether its plans depend on what only the compiler knows."""
        return self.uses_resident_blocks or any(launch.sized_types for launch in self.launches)


@dataclass(frozen=True, eq=False)
class Manifest:
    """A `Manifest` is a kernel's kernel.yaml, read and checked."""

    name: str
    folder: Path
    problem: Mapping[str, ProblemKey]
    tensors: Mapping[str, Tensor]
    scalars: Mapping[str, Scalar]
    require: tuple[Rule, ...]  # what callers must keep to
    flops: Expr | None
    bytes: Expr | None
    inputs: Hook | None
    reference: "Hook | Variant | Candidate | None"  # a candidate is trusted; with None, no values are checked
    tolerance: Mapping[str, Tolerance | None]  # per output; None is exact
    peers: Mapping[str, Hook]
    variants: Mapping[str, Variant]
    document: Any  # the flat form of the YAML, for hooks and bundles
    text: Specializer | None = None
    specializes: tuple[str, str] | None = None  # the kernel and the text that this manifest was made from
    headers: tuple[tuple[str, str], ...] = ()  # generated ones: name and contents
    peer_reference: Hook | Variant | None = None  # for peers that round where the kernel does not
    batch_sizes: tuple[str, ...] = ()  # the sizes that count independent rows
    data: tuple[Path, ...] = ()  # the files that its Python hooks read

    @cached_property
    def sizes(self) -> tuple[str, ...]:
        return tuple(name for name, key in self.problem.items() if not key.choices)

    @cached_property
    def lookup_sizes(self) -> tuple[str, ...]:
        """Return the sizes that lookup goes by."""
        return tuple(name for name in self.sizes if self.problem[name].selects)

    @cached_property
    def choices(self) -> tuple[str, ...]:
        return tuple(name for name, key in self.problem.items() if key.choices)

    @property
    def checked(self) -> str:
        """Return what its outputs are compared with, as a table records it."""
        if isinstance(self.reference, Candidate):
            return f"trusted {self.reference}"
        return "reference" if self.reference else UNVERIFIED

    def choices_of(self, problem: Problem) -> dict[str, int | str]:
        return {name: problem[name] for name in self.choices}

    def choices_key(self, problem: Problem) -> tuple[int | str, ...]:
        """Return the problem's compile-time choices in a form that can be hashed."""
        return tuple(self.choices_of(problem).values())

    def usable_targets(self, gpu: GpuModel) -> tuple[str, ...]:
        """Return the targets that a GPU may run this kernel as.

        A manifest that singles out sm80 and never sm86 means its sm80 code for the sm86 cards too.
        """
        own, *older = gpu.targets
        if older and own not in self._compared_targets:
            left_out = any(older[0] in v.targets and own not in v.targets for v in self.variants.values())
            is_named = any(own in v.targets and older[0] not in v.targets for v in self.variants.values())
            if not is_named and (left_out or older[0] in self._compared_targets):
                return (older[0],)
        return tuple(target for target in gpu.targets if self.variants_for(target))

    @cached_property
    def _compared_targets(self) -> set[str]:
        """Return the targets that are quoted in expressions, as in `target == 'sm80'`."""
        return set(re.findall(r"""(?:'|\\")(sm[0-9]+)""", json.dumps(self.document, default=str)))

    def variants_for(self, target: str) -> list[Variant]:
        return [variant for variant in self.variants.values() if target in variant.targets]


@dataclass(frozen=True)
class Candidate:
    """A `Candidate` is one way to run a kernel: a variant, and a value for each of its params."""

    variant: Variant
    config: Config

    @cached_property
    def key(self) -> tuple[str, tuple[Value, ...]]:
        return self.variant.name, tuple(self.config.values())

    @cached_property
    def order(self) -> Order | None:
        """Return the order of summation, or None unless it is known to be the same for every row of every batch."""
        summation = self.variant.summation
        with suppress(Undefined):
            if summation and (summation.when is None or summation.when(dict(self.config))):
                return summation.family, *(self.config[name] for name in summation.params)
        return None

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self.key == other.key

    def __str__(self) -> str:
        return f"{self.variant.name} {describe(self.config)}".strip()

    def to_json(self) -> dict[str, Any]:
        return {"variant": self.variant.name, "config": dict(self.config)}
