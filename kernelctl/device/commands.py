"""This module encodes work for a stream ahead of time, so that repeating it costs one driver call."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kernelctl.device.driver import api, call
from kernelctl.errors import DriverError
from kernelctl.spec.abi import TENSOR_MAP_BYTES, leaves, offsets
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.manifest.model import PROMOTIONS
from kernelctl.spec.plan import Number, Operand, Pointer, TensorMap
from kernelctl.spec.scalar_types import SCALAR_TYPES


class Command(NamedTuple):
    """A `Command` is one driver call, with all its arguments."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    keep: object = None  # memory that `args` points into


def command(name: str, *args: object, keep: object = None) -> Command:
    """Return the command that calls a driver function by name."""
    return Command(name, getattr(api(), name), args, keep)


def enqueue(commands: Sequence[Command]) -> None:
    """Run the commands in order."""
    for name, function, args, _ in commands:
        if status := function(*args)[0]:
            raise DriverError(name, status.name)


def set_bytes(address: int, value: int, size: int, stream: int) -> Command:
    """Return the command that fills device memory with one byte."""
    return command("cuMemsetD8Async", address, value, size, stream)


def copy_bytes(destination: int, source: int, size: int, stream: int) -> Command:
    """Return the command that copies device memory."""
    return command("cuMemcpyDtoDAsync", destination, source, size, stream)


class Arguments:
    """`Arguments` holds a kernel's arguments, encoded as far as is possible before the addresses are known."""

    def __init__(self, args: Sequence[Operand]) -> None:
        *self._starts, size = offsets(args)
        self._fixed = bytearray(size + 1)
        self._pointers: list[tuple[int, str]] = []
        self._scalars: list[tuple[slice, Callable[[float], bytes], str]] = []
        self._maps: list[tuple[int, str, Callable[[int], bytes]]] = []
        for offset, arg in leaves(args):
            if isinstance(arg, Pointer):
                self._pointers.append((offset, arg.buffer))
            elif isinstance(arg, Number):
                place, pack = slice(offset, offset + DTYPES[arg.type].size), SCALAR_TYPES[arg.type]
                if isinstance(arg.value, str):
                    self._scalars.append((place, pack, arg.value))
                else:
                    self._fixed[place] = pack(arg.value)
            elif arg.shape:
                self._maps.append((offset, arg.tensor, _map_encoder(arg)))

    def launch(self, function: Any, config: Any, addresses: Mapping[str, int], scalars: Mapping[str, float]) -> Command:
        """Return the command that launches the kernel. A tensor that the problem lacks is a null pointer."""
        data = self._fixed.copy()
        for offset, buffer in self._pointers:
            struct.pack_into("Q", data, offset, addresses.get(buffer, 0))
        for place, pack, name in self._scalars:
            data[place] = pack(scalars[name])
        for offset, tensor, encode in self._maps:
            data[offset : offset + TENSOR_MAP_BYTES] = encode(addresses.get(tensor, 0))
        pinned = ctypes.c_char.from_buffer(data)
        base = ctypes.addressof(pinned)
        table = (ctypes.c_void_p * len(self._starts))(*[base + start for start in self._starts])
        return command("cuLaunchKernelEx", config, function, ctypes.addressof(table), 0, keep=(pinned, table))


def _map_encoder(tensor_map: TensorMap) -> Callable[[int], bytes]:
    """Return the function from a tensor's address to its TMA descriptor."""
    cu = api()
    dtype = DTYPES[tensor_map.dtype]
    rank = len(tensor_map.shape)
    element = cu.CUtensorMapDataType(dtype.tensor_map_code)
    # The driver lists dimensions innermost first, and leaves out the innermost stride.
    description = (
        [cu.cuuint64_t(extent) for extent in reversed(tensor_map.shape)],
        [cu.cuuint64_t(stride * dtype.size) for stride in reversed(tensor_map.strides[:-1])] or [cu.cuuint64_t(0)],
        [cu.cuuint32_t(extent) for extent in reversed(tensor_map.box)],
        [cu.cuuint32_t(1) for _ in range(rank)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle((0, 32, 64, 128).index(tensor_map.swizzle)),
        cu.CUtensorMapL2promotion(PROMOTIONS.index(tensor_map.promotion)),
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    def encode(address: int) -> bytes:
        encoded = call("cuTensorMapEncodeTiled", element, rank, address, *description)
        return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)

    return encode
