"""This module writes new kernel folders, for `init` and `import`."""

import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from kernelctl.adopt.cuda_signature import CudaSignature, CudaSource
from kernelctl.adopt.draft import Draft
from kernelctl.adopt.schema import schema_text
from kernelctl.compiler.sources import MAX_FILE_BYTES
from kernelctl.errors import InputError, KernelctlError, unknown
from kernelctl.files import read_input, write_atomically
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.spec import yaml_text
from kernelctl.spec.document import IDENTIFIER
from kernelctl.spec.manifest.model import Problem
from kernelctl.spec.manifest.reader import FILE_NAME, load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.target import GpuModel

STARTER = Path(__file__).parent / "starter"
WORKLOAD = "workload.yaml"
_UNDEFINED_MACRO = re.compile(r'identifier "([A-Z][A-Z0-9_]*|M_[A-Z0-9_]+f|block_size_[xyz])" is undefined')


def write_starter(folder: Path) -> list[Path]:
    """Write a kernel that works as it is, and return its files."""
    files = {name: (STARTER / name).read_text() for name in (FILE_NAME, "kernel.cu", "reference.py", WORKLOAD)}
    files[FILE_NAME] = files[FILE_NAME].replace("name: NAME", yaml_text.pair("name", _kernel_name(folder)))
    return create(folder, files)


def write_draft(folder: Path, path: Path, entry: str | None, gpu: GpuModel) -> tuple[list[Path], str | None]:
    """Write a draft for a source that stays where it is. Return the files, and any reason why it does not build."""
    source = CudaSource(read_input(path, MAX_FILE_BYTES).decode("utf-8-sig", errors="replace"))
    kernel, name = _choose_kernel(path, source.kernels(), entry), _kernel_name(folder)
    # Each compilation reveals one name that the source expects from its build. Only the last draft is the user's.
    undefined: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        while True:
            draft, trial = Draft(source, kernel, undefined), Path(scratch, str(len(undefined)))
            create(trial, _draft_files(draft, name, path, trial))
            fault = first_fault(trial, gpu)
            if not (found := _UNDEFINED_MACRO.search(fault or "")) or found[1] in undefined:
                break
            undefined.append(found[1])
    return create(folder, _draft_files(draft, name, path, folder)), first_fault(folder, gpu)


def _draft_files(draft: Draft, name: str, source: Path, folder: Path) -> dict[str, str]:
    manifest = draft.manifest(name, os.path.relpath(source.resolve(), folder.resolve()))
    return {FILE_NAME: manifest, "reference.py": draft.reference(), WORKLOAD: draft.workload()}


def _choose_kernel(path: Path, kernels: dict[str, CudaSignature], entry: str | None) -> CudaSignature:
    """Return the kernel that --entry names, with or without its namespaces, or else the source's only kernel."""
    if not kernels:
        raise InputError(f"{path}: found no definition of a __global__ function")
    matches = [kernel for name, kernel in kernels.items() if entry in (None, name, name.rpartition("::")[2])]
    if not matches:
        raise InputError(f"{path}: {unknown('kernel', entry, kernels)}")
    if len(matches) > 1 and entry not in kernels:
        raise InputError(f"{path}: choose a kernel with --entry: {', '.join(kernel.name for kernel in matches)}")
    return kernels.get(entry or "", matches[0])


def first_fault(folder: Path, gpu: GpuModel, problem: Problem | None = None) -> str | None:
    """Return why the kernel in a folder does not build, or None if it does."""
    try:
        manifest = load_manifest(folder / FILE_NAME)
        case = Case.nominal(manifest, problem or dict.fromkeys(manifest.problem, 1), gpu)
        JitStore(manifest, []).choose(case, gpu, None)
    except KernelctlError as error:
        return str(error).partition(": ")[2] or str(error)
    return None


def _kernel_name(folder: Path) -> str:
    name = re.sub(r"[ .-]", "_", folder.resolve().name)
    if not IDENTIFIER.fullmatch(name):
        raise InputError(f"{folder}: the folder names the kernel, so it needs letters, digits and underscores")
    return name


def create(folder: Path, files: Mapping[str, str | bytes]) -> list[Path]:
    """Write a kernel's files and its schema into a folder, over no other file, and return their paths.

    A failure removes what was written. A kill may leave some whole files, but the manifest is written last, and the
    same command then accepts the files that are already right.
    """
    contents = {
        folder / name: os.fsencode(data)
        for name, data in {**files, "kernel.schema.json": schema_text("manifest")}.items()
    }
    manifest = folder / FILE_NAME
    existing = [path for path in contents if os.path.lexists(path)]
    if taken := [path for path in existing if path == manifest or not _holds(path, contents[path])]:
        raise InputError(f"{taken[0]} already exists; nothing was written")
    with ExitStack() as undo:
        for new_folder in reversed([each for each in (folder, *folder.parents) if not os.path.lexists(each)]):
            undo.callback(_remove, new_folder)
        for path in sorted(contents, key=lambda path: path == manifest):
            if path not in existing:
                undo.callback(_remove, path)
                write_atomically(path, contents[path])
        undo.pop_all()
    return list(contents)


def _holds(path: Path, data: bytes) -> bool:
    """Return whether a path is a regular file, and no link, with exactly these contents."""
    return not path.is_symlink() and path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data


def _remove(path: Path) -> None:
    """Remove a file or an empty folder, if that is possible."""
    with suppress(OSError):
        (path.rmdir if path.is_dir() else path.unlink)()
