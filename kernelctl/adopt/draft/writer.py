"""This module drafts a kernel's folder, and compiles the draft until it has found what the source needs to build."""

import ast
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.draft.files import BuildSettings, Draft
from kernelctl.adopt.known_macros import header_defining
from kernelctl.adopt.scaffold import NEEDS_NVCC, create, first_fault, kernel_name
from kernelctl.compiler.sources import MAX_FILE_BYTES
from kernelctl.errors import InputError
from kernelctl.files import read_input
from kernelctl.spec.target import GpuModel

_EXTRACTED = "kernel.cu"  # the name of a source that was a string in a Python file
_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined')
_MISSING_HEADER = re.compile(r'open source file "([^"]+)"|fatal error: (\S+): No such file')
_OF_A_LIBRARY = re.compile(r"_\w*|cu[a-z]*[A-Z]\w*|std(in|out|err)|errno")
_INCLUDE_FOLDERS = (".", "include", "inc", "src", "csrc", "[Cc]ommon", "*/*/include")
_MAX_LEVELS = 6  # above the source, at which a header is sought


@dataclass(frozen=True)
class DraftResult:
    """A `DraftResult` says what `write_draft` wrote."""

    files: list[Path]
    fault: str | None  # why the draft does not build
    why_nvcc: str | None  # what stops NVRTC, if the draft uses nvcc
    guessed: list[str]  # the names that the source does not define, and that became tunables


def write_draft(folder: Path, path: Path, entry: str | None, include: Sequence[Path], gpu: GpuModel) -> DraftResult:
    """Write a draft for a source, which stays where it is. One that is a string in a Python file is copied out."""
    name, settings = kernel_name(folder), BuildSettings([*include])
    text = read_input(path, MAX_FILE_BYTES).decode("utf-8-sig", errors="replace")
    copied = {_EXTRACTED: (text := _cuda_string(path, text, entry))} if path.suffix == ".py" else {}

    def write(draft: Draft, into: Path) -> list[Path]:
        return create(into, draft.files(name, into / _EXTRACTED if copied else path, into) | copied)

    while True:
        source = CudaSource(text, path, settings.include)
        try:
            draft = Draft(source, source.kernel(entry), settings)
        except InputError:  # a header that was not found may define the kernel, or a parameter's type
            if any(_add_folder(settings, header, path) for header in source.missing_headers()):
                continue
            raise
        with tempfile.TemporaryDirectory() as scratch:
            write(draft, Path(scratch, name))
            fault = first_fault(Path(scratch, name), gpu, draft.problem)
        if fault and _supply(settings, fault, source, path):
            continue
        if not fault or settings.why_nvcc or not gpu.target.startswith("sm"):
            break
        settings.why_nvcc = fault
        settings.undefined = [each for each in settings.undefined if not header_defining(each)]
    if fault and settings.why_nvcc and not _is_further(fault, settings.why_nvcc):
        fault, settings.why_nvcc = settings.why_nvcc, None
    guessed = [each for each in settings.undefined if each in draft.tunables.params]
    return DraftResult(write(draft, folder), fault, settings.why_nvcc, guessed)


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
    folder = _folder_with(header, source.resolve())
    new = [folder] if folder and folder not in settings.include else []
    settings.include += new
    return bool(new)


def _folder_with(header: str, source: Path) -> Path | None:
    """Return the nearest of the usual include folders of the source's project that has a header."""
    for parent in source.parents[:-2][:_MAX_LEVELS]:  # never /, /usr or /home
        with suppress(OSError):
            for pattern in _INCLUDE_FOLDERS:
                for folder in sorted(parent.glob(pattern)) if pattern != "." else [parent]:
                    if (folder / header).is_file():
                        return folder
            if (parent / ".git").exists():
                break
    return None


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
