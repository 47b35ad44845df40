"""This module drafts a kernel's folder, and compiles the draft until it has found what the source needs to build."""

import ast
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelctl.adopt.cuda.launches import find_uses
from kernelctl.adopt.cuda.signature import CudaSignature
from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.draft.files import BuildSettings, Draft
from kernelctl.adopt.known_macros import header_defining
from kernelctl.adopt.scaffold import NEEDS_NVCC, create, first_fault, kernel_name, without_advice
from kernelctl.compiler.sources import MAX_FILE_BYTES
from kernelctl.errors import InputError
from kernelctl.files import read_input
from kernelctl.spec.target import GpuModel

_EXTRACTED = "kernel.cu"  # the name of a source that was a string in a Python file
_HEADERS = (".cuh", ".h", ".hpp")
_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined')
_MISSING_HEADER = re.compile(r'open source file "([^"]+)"|fatal error: (\S+): No such file')
_OF_A_LIBRARY = re.compile(r"_\w*|cu[a-z]*[A-Z]\w*|std(in|out|err)|errno")
_INCLUDE_FOLDERS = ("include", "inc", "src", "csrc", "[Cc]ommon", "*/*/include")
_MAX_LEVELS = 6  # above the source, at which a header is sought


@dataclass(frozen=True)
class DraftResult:
    """A `DraftResult` says what `write_draft` wrote."""

    files: list[Path]
    source: Path  # the one given, or a file that includes it
    fault: str | None  # why the draft does not build
    why_nvcc: str | None  # what stops NVRTC, if the draft uses nvcc
    guessed: list[str]  # the names that the source does not define, and that became tunables


class _Attempt(NamedTuple):
    path: Path
    draft: Draft
    settings: BuildSettings
    fault: str | None


def write_draft(folder: Path, path: Path, entry: str | None, include: Sequence[Path], gpu: GpuModel) -> DraftResult:
    """Write a draft for a source, which stays where it is. One that is a string in a Python file is copied out.

    A header that does not build alone, or shows no instance of its template, gives way to a file that includes it.
    """
    name, text = kernel_name(folder), _read(path)
    copied = {_EXTRACTED: (text := _cuda_string(path, text, entry))} if path.suffix == ".py" else {}

    def write(draft: Draft, source: Path, into: Path) -> list[Path]:
        return create(into, draft.files(name, into / _EXTRACTED if copied else source, into) | copied)

    def fault_of(draft: Draft, source: Path) -> str | None:
        with tempfile.TemporaryDirectory() as scratch:
            write(draft, source, Path(scratch, name))
            return first_fault(Path(scratch, name), gpu, draft.problem)

    may_use_nvcc = gpu.target.startswith("sm")
    best = _attempt(path, text, entry, include, fault_of, may_use_nvcc)
    kernel = best.draft.kernel
    lacks_instance = kernel.template and not best.draft.tunables.uses
    if path.suffix in _HEADERS and (best.fault or lacks_instance) and (other := _including_file(path, kernel, include)):
        second = _attempt(other, _read(other), kernel.name, include, fault_of, may_use_nvcc)
        best = best if second.fault else second
    guessed = [each for each in best.settings.undefined if each in best.draft.tunables.params]
    why_nvcc = best.settings.why_nvcc and without_advice(best.settings.why_nvcc)
    return DraftResult(write(best.draft, best.path, folder), best.path, best.fault, why_nvcc, guessed)


def _attempt(
    path: Path,
    text: str,
    entry: str | None,
    include: Sequence[Path],
    fault_of: Callable[[Draft, Path], str | None],
    may_use_nvcc: bool,
) -> _Attempt:
    """Draft and compile a source again and again, each time with the macro, folder or compiler that it lacked."""
    settings = BuildSettings([*include])
    while True:
        source = CudaSource(text, path, settings.include)
        try:
            draft = Draft(source, source.kernel(entry), settings)
        except InputError:  # a header that was not found may define the kernel, or a parameter's type
            if any(_add_folder(settings, header, path) for header in source.missing_headers()):
                continue
            raise
        fault = fault_of(draft, path)
        if fault and _supply(settings, fault, source, path):
            continue
        if not fault or settings.why_nvcc or not may_use_nvcc:
            break
        settings.why_nvcc = fault
        settings.undefined = [each for each in settings.undefined if not header_defining(each)]
    if fault and settings.why_nvcc and not _is_further(fault, settings.why_nvcc):
        fault, settings.why_nvcc = settings.why_nvcc, None
    return _Attempt(path, draft, settings, fault)


def _including_file(header: Path, kernel: CudaSignature, include: Sequence[Path]) -> Path | None:
    """Return the nearest source that includes a header's kernel, and in which that is launched or instantiated."""
    for path in (each for folder in _project_folders(header) for each in sorted(folder.glob("*.cu"))):
        with suppress(InputError):
            if header.name in (text := _read(path)) or kernel.short_name in text:
                source = CudaSource(text, path, include)
                if source.defining_file(kernel) == header.resolve() and find_uses(source, kernel, ()):
                    return path
    return None


def _read(path: Path) -> str:
    return read_input(path, MAX_FILE_BYTES).decode("utf-8-sig", errors="replace")


def _is_further(nvcc_fault: str, nvrtc_fault: str) -> bool:
    """Return whether nvcc got past what stops NVRTC or, where there is no nvcc, is likely to."""
    if "error:" not in nvcc_fault:
        return bool(NEEDS_NVCC.search(nvrtc_fault))
    return len({_missing_header(each) or each.rpartition("error:")[2] for each in (nvcc_fault, nvrtc_fault)}) > 1


def _missing_header(fault: str) -> str | None:
    found = _MISSING_HEADER.search(fault)
    return found[1] or found[2] if found else None


def _supply(settings: BuildSettings, fault: str, source: CudaSource, path: Path) -> bool:
    """Add the macro or the include folder whose lack a fault reports, and return whether there was one to add."""
    if (found := _UNDEFINED.search(fault)) and (name := found[1]) not in settings.undefined:
        if header_defining(name) or (source.is_used_as_value(name) and not _OF_A_LIBRARY.fullmatch(name)):
            settings.undefined.append(name)
            return True
    elif header := _missing_header(fault):
        return _add_folder(settings, header, path)
    return False


def _add_folder(settings: BuildSettings, header: str, source: Path) -> bool:
    """Add the project's folder that has a header, and return whether there was one to add."""
    folder = _folder_with(header, source)
    new = [folder] if folder and folder not in settings.include else []
    settings.include += new
    return bool(new)


def _folder_with(header: str, source: Path) -> Path | None:
    """Return the nearest of the usual include folders of the source's project that has a header."""
    for parent in _project_folders(source):
        with suppress(OSError):
            for folder in (parent, *(each for pattern in _INCLUDE_FOLDERS for each in sorted(parent.glob(pattern)))):
                if (folder / header).is_file():
                    return folder
    return None


def _project_folders(source: Path) -> Iterator[Path]:
    """Yield a source's folder and those above it, up to the root of its repository, but never /, /usr or /home."""
    for parent in source.resolve().parents[:-2][:_MAX_LEVELS]:
        yield parent
        if os.path.lexists(parent / ".git"):
            return


def _cuda_string(path: Path, text: str, entry: str | None) -> str:
    """Return the string in a Python file that defines the kernel. The file is parsed, and not run."""
    try:
        strings = [node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)]
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    name = (entry or "").partition("<")[0].rpartition("::")[2]
    sources = [each for each in strings if isinstance(each, str) and "__global__" in each and name in each]
    if len(sources) != 1:
        advice = "; choose a kernel with --entry" if sources and not entry else ""
        raise InputError(f"{path}: expected one string that defines the kernel, found {len(sources)}{advice}")
    return sources[0]
