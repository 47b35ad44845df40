"""This module defines what a compiler back end is given, and what it must provide."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.sources import Snapshot
from kernelctl.files import digest
from kernelctl.spec.plan import CONSTEXPR
from kernelctl.spec.target import Target


@dataclass(frozen=True)
class CompileRequest:
    """A `CompileRequest` holds all the inputs of one compilation."""

    backend: str  # a key of `BACKENDS`
    version: str  # the back end's name and version, and what it says of its installation
    sources: Snapshot
    entry: str
    options: tuple[str, ...]
    defines: tuple[str, ...]
    checks: str = ""  # static assertions, and any table of sizes, that follow the source
    include_folders: tuple[Path, ...] = ()  # the toolkit's; the hash of `sources` covers the headers that it uses

    @cached_property
    def key(self) -> str:
        """Return the hash of the inputs, under which the result is cached."""
        inputs = [self.version, self.sources.hash, self.entry, self.options, self.defines]
        return digest(json.dumps(inputs) + self.checks)

    @property
    def text(self) -> bytes:
        """Return the main file as the compiler sees it: the definitions, the source, and then the checks."""
        # -D would also rewrite the compiler's built-in header, where `mode` or `size` may name a parameter.
        return (
            "".join([*map(_definition, self.defines), "#line 1\n"]).encode() + self.sources.text + self.checks.encode()
        )


def _definition(define: str) -> str:
    if define.startswith(CONSTEXPR):
        return f"{define};\n"
    return f"#define {' '.join(define.replace('=', ' ', 1).split())}\n"


class Compiler(Protocol):
    """A `Compiler` is a module in `backends` that has these functions.

    Only `compile` runs in a child process. The others run in the application's, so they must not start a compilation.
    """

    NEEDS_FOLDER: bool  # whether `compile` is given an empty folder, which is removed however it ends

    def version(self) -> str:
        """Return the compiler's name and full version, such as `nvrtc 13.0.88`. Raise MachineError if it is missing."""

    def installation(self) -> str:
        """Return whatever else on this machine decides a result. It is part of the cache key, and is not recorded."""

    def options(self, target: Target, debug: bool) -> list[str]:
        """Return the options that come before a variant's flags. Raise MachineError if the target is unsupported."""

    def include_folders(self) -> tuple[Path, ...]:
        """Return the folders of the toolkit's headers, which are hashed but not copied into a snapshot."""

    def stand_in_headers(self) -> Mapping[str, str]:
        """Return the text of each standard header that the compiler lacks."""

    def compile(self, request: CompileRequest, folder: Path | None) -> Cubin | CompileFailure:
        """Compile a request. If that read a header that the key misses, list it or mark the result not cacheable."""
