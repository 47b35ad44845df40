"""This module has the compiler put the sizes of C++ types into a cubin, and reads them back."""

import struct
from collections.abc import Sequence

from kernelctl.compiler.cubin import Cubin

_SYMBOL = "kc_type_sizes"


def size_table(types: Sequence[str]) -> str:
    """Return C++ to append to a source, which defines an array of the types' sizes."""
    sizes = ", ".join(f"sizeof({name})" for name in types)
    table = f'extern "C" {{ __device__ unsigned long long {_SYMBOL}[] = {{{sizes}}}; }}'
    return f'\n#line 1 "shared"\n{table}\n' if types else ""


def type_sizes(cubin: Cubin) -> tuple[int, ...]:
    """Return the sizes in a cubin's table, which are none if it has no table."""
    return tuple(size for (size,) in struct.iter_unpack("<Q", cubin.initial_value(_SYMBOL)))
