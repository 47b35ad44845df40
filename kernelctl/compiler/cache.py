"""Compiler results on disk, one file each, named by the hash of all that went in."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kernelctl.compiler.cubin import Cubin, Resources
from kernelctl.files import cache_folder, digest, write_atomically


@dataclass(frozen=True)
class CompileFailure:
    """A source that did not compile."""

    reason: str  # one line
    log: str = ""


def _path(key: str) -> Path:
    return cache_folder() / "cubins-1" / key[:2] / key


def fetch(key: str) -> Cubin | CompileFailure | None:
    """A file is a checksum line, a JSON line and the image. A damaged one is a miss."""
    try:
        checksum, _, body = _path(key).read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != digest(body).encode():
        return None
    header, _, image = body.partition(b"\n")
    return Cubin(image, Resources.from_json(json.loads(header))) if image else CompileFailure(*json.loads(header))


def store(key: str, result: Cubin | CompileFailure) -> None:
    if isinstance(result, Cubin):
        body = json.dumps(result.resources.to_json()).encode() + b"\n" + result.image
    else:
        body = json.dumps([result.reason, result.log]).encode() + b"\n"
    with suppress(OSError):  # a full or read-only disk costs only time
        write_atomically(_path(key), digest(body).encode() + b"\n" + body)
