"""This module lists the C types that a kernel takes by value, and encodes numbers as them."""

import math
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kernelctl.spec.dtypes import DTYPES

FLOAT_TYPES = ("f16", "bf16", "f32", "f64")
# Expressions and run-time integers are signed and have 64 bits, so a u64 cannot be given the upper half of its range.
INTEGER_RANGES = {
    **{f"i{bits}": range(-(1 << bits - 1), 1 << bits - 1) for bits in (8, 16, 32, 64)},
    **{f"u{bits}": range(1 << min(bits, 63)) for bits in (8, 16, 32, 64)},
}


def _narrow_float(exponent_bits: int, value: float) -> bytes:
    """Return the nearest float of 16 bits, with ties to even. planning.h has the same in C++."""
    fraction_bits, least_exponent = 15 - exponent_bits, 2 - (1 << exponent_bits - 1)
    infinity = (1 << exponent_bits) - 1 << fraction_bits
    if math.isnan(value):
        return b"\xff\x7f"
    bits = infinity if value else 0
    if value and math.isfinite(value):
        exponent = max(math.frexp(value)[1] - 1, least_exponent)
        # The significand's leading 1, and any carry out of it, add to the exponent's field.
        significand = round(math.ldexp(abs(value), fraction_bits - exponent))
        bits = min((exponent - least_exponent << fraction_bits) + significand, infinity)
    return struct.pack("H", bits | (math.copysign(1, value) < 0) << 15)


_FORMATS = {"i8": "b", "u8": "B", "i16": "h", "u16": "H", "i32": "i", "u32": "I", "i64": "q", "u64": "Q"}
_FORMATS |= {"bool": "?", "f32": "f", "f64": "d"}
# Each scalar type, with the function from a number to its bytes.
SCALAR_TYPES: dict[str, Callable[[Any], bytes]] = {name: struct.Struct(code).pack for name, code in _FORMATS.items()}
SCALAR_TYPES |= {"f16": partial(_narrow_float, 5), "bf16": partial(_narrow_float, 8)}


class VectorType(NamedTuple):
    """A `VectorType` is one of CUDA's built-in structs of numbers, such as `float4`."""

    element: str
    lanes: int
    alignment: int


def _vector(element: str, lanes: int) -> VectorType:
    size = DTYPES[element].size
    return VectorType(element, lanes, size if lanes == 3 else min(lanes * size, 16))


_ELEMENTS = {"char": "i8", "short": "i16", "int": "i32", "long": "i64", "longlong": "i64"}
_ELEMENTS |= {f"u{name}": f"u{element[1:]}" for name, element in _ELEMENTS.items()} | {"float": "f32", "double": "f64"}
VECTOR_TYPES = {f"{name}{n}": _vector(element, n) for name, element in _ELEMENTS.items() for n in (1, 2, 3, 4)}
VECTOR_TYPES |= {
    f"{name}4_{alignment}a": VectorType(element, 4, alignment)
    for name, element in _ELEMENTS.items()
    for alignment in (16, 32)
    if DTYPES[element].size == 8
}
VECTOR_TYPES |= {"dim3": _vector("u32", 3), "half2": _vector("f16", 2), "bfloat162": _vector("bf16", 2)}
