"""How kernel arguments lie in memory: C's rules for size, alignment and padding."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelctl.spec.expr import round_up
from kernelctl.spec.manifest import SCALAR_FORMATS, Arg, MapArg, PointerArg, ScalarArg
from kernelctl.spec.plan import Number, Operand, Pointer, Struct, TensorMap

TENSOR_MAP_BYTES = 128


class Extent(NamedTuple):
    size: int
    alignment: int


def extent(arg: Arg | Operand) -> Extent:
    if isinstance(arg, PointerArg | Pointer):
        return Extent(8, 8)
    if isinstance(arg, MapArg | TensorMap):
        return Extent(TENSOR_MAP_BYTES, 64)
    if isinstance(arg, ScalarArg | Number):
        size = struct.calcsize(SCALAR_FORMATS[arg.type])
        return Extent(size, size)
    alignment = max(extent(member).alignment for member in arg.fields)
    return Extent(round_up(offsets(arg.fields)[-1], alignment), alignment)


def offsets(args: Sequence[Arg | Operand]) -> list[int]:
    """Where each begins when they are laid end to end, and then where the last one ends."""
    found, end = [], 0
    for arg in args:
        size, alignment = extent(arg)
        found.append(round_up(end, alignment))
        end = found[-1] + size
    return [*found, end]


def leaves(args: Sequence[Operand], base: int = 0) -> Iterator[tuple[int, Pointer | Number | TensorMap]]:
    """Everything that is not a struct, with its offset."""
    for offset, arg in zip(offsets(args), args, strict=False):
        if isinstance(arg, Struct):
            yield from leaves(arg.fields, base + offset)
        else:
            yield base + offset, arg
