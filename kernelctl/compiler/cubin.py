"""A compiled kernel, and what its ELF file and the compiler's log say about it."""

import re
import struct
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from kernelctl.files import digest

# Attributes of a cubin's .nv.info sections.
_MAX_THREADS, _PARAM, _CLUSTER, _LARGE_PARAM = 0x05, 0x17, 0x3D, 0x45
_IS_ENTRY = 0x10  # a bit of a symbol's st_other
_NOTE = re.compile(r"\((C75[0-9][0-9])\) *(.*?)(?: in (?:the )?function '.*)?$", re.MULTILINE)


@dataclass(frozen=True)
class Resources:
    symbol: str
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
        return asdict(self)

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Resources":
        tuples: dict[str, Any] = {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        return Resources(**fields | tuples)


@dataclass(frozen=True)
class Cubin:
    image: bytes
    resources: Resources

    @cached_property
    def hash(self) -> str:
        return digest(self.image)[:16]

    @cached_property
    def kernel_count(self) -> int:
        """The number of `__global__` functions in the cubin. An AMD code object counts as having one."""
        symbols = struct.iter_unpack("<IBBHQQ", section(self.image, ".symtab"))
        return max(sum(bool(other & _IS_ENTRY) for _, _, other, *_ in symbols), 1)


def read_resources(image: bytes, symbol: str, log: str) -> Resources:
    """`log` is that of ptxas -v, which has a paragraph for every kernel in the source."""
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


def section(image: bytes, name: str) -> bytes:
    (table,) = struct.unpack_from("<Q", image, 0x28)
    stride, count, names_index = struct.unpack_from("<3H", image, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", image, table + index * stride) for index in range(count)]
    for name_offset, offset, size in headers:
        if image.startswith(name.encode() + b"\0", headers[names_index][1] + name_offset):
            return image[offset : offset + size]
    return b""


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, position)
        position += 4
        if form == 4:  # the other forms keep their value in the size field
            yield attribute, info[position : position + size]
            position += size
