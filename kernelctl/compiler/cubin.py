"""This module reads what a compiled kernel needs from its ELF file and from the compiler's log."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from kernelctl.errors import InputError
from kernelctl.files import digest

# Attributes of a cubin's .nv.info sections.
_MAX_THREADS, _PARAM, _CLUSTER, _LARGE_PARAM = 0x05, 0x17, 0x3D, 0x45
_SYMBOL = struct.Struct("<IBBHQQ")  # the name's offset, st_info, st_other, the section, the value and the size
_IS_ENTRY, _IS_SHARED = 0x10, 0x40  # bits of st_other
_GLOBAL_BINDING = 1
_RELOCATABLE = b"\1\0"  # an e_type
_DRIVER_FUNCTIONS = {"vprintf", "malloc", "free", "__assertfail"}  # the driver supplies these when it loads a cubin
_NOTE = re.compile(r"\((C75[0-9][0-9])\) *(.*?)(?: in (?:the )?function '.*)?$", re.MULTILINE)


@dataclass(frozen=True)
class Resources:
    """`Resources` says what one kernel of a cubin needs of the GPU and of its caller."""

    symbol: str  # the kernel's mangled name
    registers: int
    static_shared: int
    spill_bytes: int
    stack_bytes: int
    barriers: int
    max_threads: int  # from __launch_bounds__; 0 if there is none
    cluster: tuple[int, ...]  # from __cluster_dims__; empty if there is none
    param_sizes: tuple[int, ...]
    notes: tuple[str, ...]  # performance losses that ptxas reports only as information

    def to_json(self) -> dict[str, Any]:
        """Return the fields as the cache and bundles store them."""
        return asdict(self)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Resources":
        """Return the resources that `to_json` stored."""
        tuples: dict[str, Any] = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        return Resources(**fields | tuples)


@dataclass(frozen=True)
class Cubin:
    """A `Cubin` is the machine code of one source, with the resources of the kernel that is launched from it."""

    image: bytes
    resources: Resources
    is_cacheable: bool = True  # false if the compiler read a header that the cache key does not cover
    library_headers: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # see `cache`

    @cached_property
    def hash(self) -> str:
        """Return the hash of the machine code, which does not say which of its kernels is launched."""
        return digest(self.image)[:16]

    @cached_property
    def kernel_count(self) -> int:
        """Return the number of `__global__` functions in the cubin. An AMD code object counts as having one."""
        return max(sum(bool(other & _IS_ENTRY) for _, _, other, *_ in self._symbols()), 1)

    @property
    def undefined_symbols(self) -> list[str]:
        """Return the symbols that only a linker could supply. Only a cubin built with -rdc can have any."""
        if self.image[16:18] != _RELOCATABLE:
            return []
        strings = section(self.image, ".strtab")
        names = [
            strings[offset : offset + 1024].partition(b"\0")[0].decode(errors="replace")
            for offset, info, other, section_index, *_ in self._symbols()
            if not section_index and info >> 4 == _GLOBAL_BINDING and other != _IS_SHARED
        ]
        return [name for name in names if name not in _DRIVER_FUNCTIONS]

    def initial_value(self, variable: str) -> bytes:
        """Return the bytes that a `__device__` variable with a C name starts with, or none if there is no such."""
        strings, wanted = section(self.image, ".strtab"), variable.encode() + b"\0"
        for name, _, _, section_index, address, size in self._symbols():
            if strings.startswith(wanted, name):
                with _reading_elf():
                    table, stride = struct.unpack_from("<Q10xH", self.image, 0x28)
                    base, offset = struct.unpack_from("<16xQQ", self.image, table + section_index * stride)
                return self.image[offset + address - base :][:size]
        return b""

    def _symbols(self) -> list[tuple[int, ...]]:
        with _reading_elf():
            return list(_SYMBOL.iter_unpack(section(self.image, ".symtab")))


@contextmanager
def _reading_elf() -> Iterator[None]:
    """Turn a read past the end of an image, or of one of its tables, into an InputError."""
    try:
        yield
    except (struct.error, IndexError, OverflowError):
        raise InputError("the cubin is damaged, or is not an ELF file; build it again") from None


@_reading_elf()
def read_resources(image: bytes, symbol: str, log: str) -> Resources:
    """Return what one kernel needs. `log` is that of ptxas -v, which has a paragraph for each kernel of the source."""
    paragraph = log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry function")[0]

    def figure(pattern: str) -> int:
        found = re.search(pattern, paragraph)
        return int(found[1]) if found else 0

    params: dict[int, int] = {}
    max_threads, cluster = 0, ()
    for attribute, payload in _attributes(section(image, f".nv.info.{symbol}")):
        if attribute in (_PARAM, _LARGE_PARAM):
            _, ordinal, _, packed = struct.unpack("<IHHI", payload)
            params[ordinal] = packed >> 18 if attribute == _PARAM else packed & 0xFFFF
        elif attribute == _MAX_THREADS:
            x, y, z = struct.unpack("<3I", payload)
            max_threads = x * y * z
        elif attribute == _CLUSTER:
            cluster = struct.unpack("<3I", payload)
    return Resources(
        symbol=symbol,
        registers=figure(r"Used (\d+) registers"),
        static_shared=figure(r"(\d+) bytes smem"),
        spill_bytes=figure(r"(\d+) bytes spill stores") + figure(r"(\d+) bytes spill loads"),
        stack_bytes=figure(r"(\d+) bytes stack frame"),
        barriers=figure(r"used (\d+) barriers"),
        max_threads=max_threads,
        cluster=cluster,
        param_sizes=tuple(size for _, size in sorted(params.items())),
        notes=tuple(dict.fromkeys(f"{code}: {text.strip()}" for code, text in _NOTE.findall(log))),
    )


@_reading_elf()
def section(image: bytes, name: str) -> bytes:
    """Return the contents of an ELF section, which are empty if there is no such section."""
    (table,) = struct.unpack_from("<Q", image, 0x28)
    stride, count, names_index = struct.unpack_from("<3H", image, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", image, table + index * stride) for index in range(count)]
    for name_offset, offset, size in headers:
        if image.startswith(name.encode() + b"\0", headers[names_index][1] + name_offset):
            return image[offset : offset + size]
    return b""


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the kind and the payload of each attribute in an .nv.info section that has a payload."""
    position = 0
    while position < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, position)
        position += 4
        if form == 4:  # the other forms keep their value in the size field
            yield attribute, info[position : position + size]
            position += size
