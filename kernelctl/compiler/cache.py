"""This module keeps compilers' results on disk, each in a file that is named by the hash of its inputs.

A file has a line with a checksum, a line of JSON, and then the cubin, if there is one.

Some headers are known only once the compiler has opened them, such as the host's under nvcc. A result lists those in
`library_headers`, each as a path and a hash, and is served only while all of them are unchanged.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from kernelctl.compiler.cubin import Cubin, Resources
from kernelctl.files import cache_folder, digest, write_atomically


@dataclass(frozen=True)
class CompileFailure:
    """A `CompileFailure` says why a request gave no cubin."""

    reason: str  # one line
    log: str = ""
    is_cacheable: bool = True  # false if the same request may yet succeed, as after a timeout
    library_headers: tuple[tuple[str, str], ...] = field(default=(), compare=False)


def _path(key: str) -> Path:
    return cache_folder() / "cubins-1" / key[:2] / key


def fetch(key: str) -> Cubin | CompileFailure | None:
    """Return the cached result, or None if there is none, it is damaged, or a library's header has changed."""
    try:
        checksum, _, body = _path(key).read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != digest(body).encode():
        return None
    header, _, image = body.partition(b"\n")
    fields = json.loads(header)
    if not isinstance(fields, dict):  # a failure from version 0.1, which refused sources that now compile
        return None
    if any(header_hash(path) != recorded for path, recorded in fields.pop("library_headers", [])):
        return None
    if not image:
        return CompileFailure(**fields)
    cubin = Cubin(image, Resources.from_json(fields))
    return None if cubin.undefined_symbols else cubin  # version 0.1 cached cubins that needed linking


def store(key: str, result: Cubin | CompileFailure) -> None:
    """Cache a result, unless it is not cacheable or the cache cannot be written."""
    if not result.is_cacheable:
        return
    fields: dict[str, Any]
    fields = result.resources.to_json() if isinstance(result, Cubin) else {"reason": result.reason, "log": result.log}
    if result.library_headers:
        fields["library_headers"] = result.library_headers
    body = json.dumps(fields).encode() + b"\n" + (result.image if isinstance(result, Cubin) else b"")
    with suppress(OSError):  # a full or read-only disk costs only time
        write_atomically(_path(key), digest(body).encode() + b"\n" + body)


def header_hash(path: str) -> str | None:
    """Return the hash of a file, or None if it cannot be read. A file is read again only after it has changed."""
    with suppress(OSError):
        status = Path(path).stat()
        return _file_hash(path, status.st_ino, status.st_size, status.st_ctime_ns)
    return None


@lru_cache(maxsize=1 << 15)
def _file_hash(path: str, *_: int) -> str:
    return digest(Path(path).read_bytes())[:16]
