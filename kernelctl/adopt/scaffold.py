"""New kernel folders."""

import os
import re
from pathlib import Path

from kernelctl.adopt.cuda_signature import CudaSignature, Source
from kernelctl.adopt.draft import Draft
from kernelctl.adopt.schema import schema_text
from kernelctl.errors import InputError, KernelctlError, unknown
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.spec import yaml_text
from kernelctl.spec.document import IDENTIFIER
from kernelctl.spec.manifest.model import Problem
from kernelctl.spec.manifest.reader import FILE_NAME, load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.target import GpuModel

STARTER = Path(__file__).parent / "starter"
WORKLOAD = "workload.yaml"
_UNDEFINED_MACRO = re.compile(r'identifier "([A-Z][A-Z0-9_]*|block_size_[xyz])" is undefined')


def write_starter(folder: Path) -> list[Path]:
    """A kernel that works as it is."""
    files = {name: (STARTER / name).read_text() for name in (FILE_NAME, "kernel.cu", "reference.py", WORKLOAD)}
    files[FILE_NAME] = files[FILE_NAME].replace("name: NAME", yaml_text.pair("name", _name(folder)))
    return create(folder, files)


def write_draft(folder: Path, path: Path, entry: str | None, gpu: GpuModel) -> tuple[list[Path], str | None]:
    """For a source that stays where it is. Returns the files, and why the draft does not build, if it does not."""
    try:
        source = Source(path.read_text(errors="replace"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    kernel, name = _choose(path, source.kernels(), entry), _name(folder)
    relative = os.path.relpath(path.resolve(), folder.resolve())
    draft = Draft(source, kernel)
    files = {FILE_NAME: draft.manifest(name, relative), "reference.py": draft.reference(), WORKLOAD: draft.workload()}
    written = create(folder, files)
    # A macro that the compiler misses is one that the source expects from its build: a tunable.
    macros: list[str] = []
    while (fault := first_fault(folder, gpu)) and (found := _UNDEFINED_MACRO.search(fault)) and found[1] not in macros:
        macros.append(found[1])
        (folder / FILE_NAME).write_text(Draft(source, kernel, macros).manifest(name, relative))
    return written, fault


def _choose(path: Path, kernels: dict[str, CudaSignature], entry: str | None) -> CudaSignature:
    if not kernels:
        raise InputError(f"{path}: found no definition of a __global__ function")
    matches = [kernel for name, kernel in kernels.items() if entry in (None, name, name.rpartition("::")[2])]
    if not matches:
        raise InputError(f"{path}: {unknown('kernel', entry, kernels)}")
    if len(matches) > 1 and entry not in kernels:
        raise InputError(f"{path}: choose a kernel with --entry: {', '.join(kernel.name for kernel in matches)}")
    return kernels.get(entry or "", matches[0])


def first_fault(folder: Path, gpu: GpuModel, problem: Problem | None = None) -> str | None:
    """Why the new kernel does not build, if it does not."""
    try:
        manifest = load_manifest(folder / FILE_NAME)
        case = Case.nominal(manifest, problem or dict.fromkeys(manifest.problem, 1), gpu)
        JitStore(manifest, []).choose(case, gpu, None)
    except KernelctlError as error:
        return str(error).partition(": ")[2] or str(error)
    return None


def _name(folder: Path) -> str:
    name = re.sub(r"[ .-]", "_", folder.resolve().name)
    if not IDENTIFIER.fullmatch(name):
        raise InputError(f"{folder}: the folder names the kernel, so it needs letters, digits and underscores")
    return name


def create(folder: Path, files: dict[str, str]) -> list[Path]:
    texts = {folder / name: text for name, text in (files | {"kernel.schema.json": schema_text("manifest")}).items()}
    if taken := [path for path in texts if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} already exists; nothing was written")
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in texts.items():
        path.write_text(text)
    return list(texts)
