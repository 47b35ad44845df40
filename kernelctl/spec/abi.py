"""This module lays kernel arguments out in memory, by C's rules for size, alignment and padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import round_up
from kernelctl.spec.manifest.model import Arg, MapArg, PointerArg, ScalarArg
from kernelctl.spec.plan import Number, Operand, Pointer, Struct, TensorMap

TENSOR_MAP_BYTES = 128


class SizeAlign(NamedTuple):
    """This is an argument's size and alignment, in bytes."""

    size: int
    alignment: int


def size_align(arg: Arg | Operand) -> SizeAlign:
    """Return the size and alignment of an argument, which may be a struct."""
    if isinstance(arg, PointerArg | Pointer):
        return SizeAlign(8, 8)
    if isinstance(arg, MapArg | TensorMap):
        return SizeAlign(TENSOR_MAP_BYTES, 64)
    if isinstance(arg, ScalarArg | Number):
        size = DTYPES[arg.type].size
        return SizeAlign(size, size)
    alignment = max(arg.alignment, *(size_align(member).alignment for member in arg.fields))
    return SizeAlign(round_up(offsets(arg.fields)[-1], alignment), alignment)


def offsets(args: Sequence[Arg | Operand]) -> list[int]:
    """Return the offset of each argument when they are laid out in order, followed by the end of the last."""
    found, end = [], 0
    for arg in args:
        size, alignment = size_align(arg)
        found.append(round_up(end, alignment))
        end = found[-1] + size
    return [*found, end]


def leaves(args: Sequence[Operand], base: int = 0) -> Iterator[tuple[int, Pointer | Number | TensorMap]]:
    """Yield the offset and value of every argument that is not a struct, looking inside those that are."""
    for offset, arg in zip(offsets(args), args, strict=False):
        if isinstance(arg, Struct):
            yield from leaves(arg.fields, base + offset)
        else:
            yield base + offset, arg
