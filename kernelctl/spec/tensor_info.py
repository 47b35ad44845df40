"""This module describes a caller's tensor, and reads a caller's problem values, whichever library they come from."""

import math
from collections.abc import Sequence

from kernelctl.spec.document import match
from kernelctl.spec.dtypes import DTYPES

# A tensor's shape; its strides in elements, or None if it is dense; its library's element type; and its device's
# ordinal, which is -1 on the host and None if unknown. It is a plain tuple, since every call builds one per tensor.
TensorInfo = tuple[tuple[int, ...], tuple[int, ...] | None, object, int | None]

_BY_COMMON_NAME = {dtype.common_name: dtype.name for dtype in DTYPES.values()}


def strides_of(info: TensorInfo) -> tuple[int, ...]:
    """Return a tensor's strides in elements, working them out if it is dense."""
    shape, strides, _, _ = info
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))) if strides is None else strides


def dtype_name(library_type: object) -> str:
    """Return kernelctl's name for a type, such as `bf16` for `torch.bfloat16`. An unknown type keeps its own name."""
    name = str(library_type).removeprefix("torch.")
    return _BY_COMMON_NAME.get(name, name)


def find_choice(value: object, choices: Sequence[int | str]) -> int | str | None:
    """Return the choice that a value means, spelled as a workload may spell it or as a library's element type."""
    if (found := match(value, choices)) is not None:
        return found
    name = dtype_name(value)
    return next((each for each in choices if each in DTYPES and DTYPES[str(each)].name == name), None)
