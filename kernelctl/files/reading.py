"""These functions read users' files within a limit on size, and hash contents."""

import hashlib
import io
from pathlib import Path

from kernelctl.errors import InputError


def digest(data: bytes | str) -> str:
    """Return the SHA-256 of the data, in hexadecimal."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def read_input(path: Path, max_bytes: int) -> bytes:
    """Return the contents of a user's file, or raise InputError if it is unreadable or over the limit."""
    try:
        with path.open("rb") as file:
            return read_limited(file, max_bytes, path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_limited(stream: io.BufferedIOBase, max_bytes: int, name: object) -> bytes:
    """Return the rest of a stream. It is read in pieces, since one large read would allocate the whole limit."""
    pieces, size = [], 0
    while piece := stream.read(1 << 20):
        if (size := size + len(piece)) > max_bytes:
            raise InputError(f"{name}: larger than the limit of {max_bytes >> 20} MiB")
        pieces.append(piece)
    return b"".join(pieces)
