"""This module reads a compiler's own list of the headers that it opened, to find any that the cache key misses."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kernelctl.compiler.cache import CompileFailure, header_hash
from kernelctl.compiler.cubin import Cubin


@contextmanager
def captured_stderr() -> Iterator[list[str]]:
    """Yield a list that, once the block has ended, holds the lines that were written to descriptor 2 inside it."""
    lines: list[str] = []
    with os.fdopen(os.memfd_create("stderr"), "w+b") as capture, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(capture.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original.fileno(), 2)
        capture.seek(0)
        lines += [line.strip() for line in os.fsdecode(capture.read()).splitlines()]


def all_inside(names: Iterable[str], folders: Sequence[Path]) -> bool:
    """Return whether each absolute path among the names is in one of the folders. Other names are a snapshot's."""
    paths = [Path(os.path.normpath(name)) for name in names if name.startswith("/")]
    return all(any(path.is_relative_to(os.path.normpath(folder)) for folder in folders) for path in paths)


def with_library_headers(result: Cubin | CompileFailure, paths: Iterable[Path], started: int) -> Cubin | CompileFailure:
    """Return a result that lists these headers. If one was written after the time `started`, it is not cacheable."""
    hashes = {path: header_hash(str(path)) or "" for path in paths}
    with suppress(OSError):
        if not any(started <= path.stat().st_ctime_ns for path in hashes):
            return replace(result, library_headers=tuple((str(path), found) for path, found in hashes.items()))
    return replace(result, is_cacheable=False)
