"""This module keeps compilers' results on disk, each in a file that is named by the hash of its inputs.

A file has a line with a checksum, a line of JSON, and then the cubin, if there is one.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kernelctl.compiler.cubin import Cubin, Resources
from kernelctl.files import cache_folder, digest, write_atomically


@dataclass(frozen=True)
class CompileFailure:
    """A `CompileFailure` says why a request gave no cubin."""

    reason: str  # one line
    log: str = ""
    is_cacheable: bool = True  # false if the same request may yet succeed, as after a timeout


def _path(key: str) -> Path:
    return cache_folder() / "cubins-1" / key[:2] / key


def fetch(key: str) -> Cubin | CompileFailure | None:
    """Return the cached result, or None if there is none or it is damaged."""
    try:
        checksum, _, body = _path(key).read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != digest(body).encode():
        return None
    header, _, image = body.partition(b"\n")
    if not image:
        return CompileFailure(*json.loads(header))
    cubin = Cubin(image, Resources.from_json(json.loads(header)))
    return None if cubin.undefined_symbols else cubin  # version 0.1 cached cubins that needed linking


def store(key: str, result: Cubin | CompileFailure) -> None:
    """Cache a result, unless it is not cacheable or the cache cannot be written."""
    if not result.is_cacheable:
        return
    if isinstance(result, Cubin):
        body = json.dumps(result.resources.to_json()).encode() + b"\n" + result.image
    else:
        body = json.dumps([result.reason, result.log]).encode() + b"\n"
    with suppress(OSError):  # a full or read-only disk costs only time
        write_atomically(_path(key), digest(body).encode() + b"\n" + body)
