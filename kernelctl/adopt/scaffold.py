"""This module writes new kernel folders, for `init` and `import`."""

import keyword
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from kernelctl.adopt.schema import schema_text
from kernelctl.compiler.request import RequestBuilder
from kernelctl.errors import InputError, KernelctlError
from kernelctl.files import write_atomically
from kernelctl.runtime.entry_check import launchable
from kernelctl.spec import yaml_text
from kernelctl.spec.document import IDENTIFIER
from kernelctl.spec.manifest.interface import COST_NAMES, DEVICE_NAMES
from kernelctl.spec.manifest.model import Problem
from kernelctl.spec.manifest.reader import FILE_NAME, load_manifest
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import defaults
from kernelctl.spec.target import GpuModel

STARTER = Path(__file__).parent / "starter"
WORKLOAD = "workload.yaml"
RESERVED = {*DEVICE_NAMES, *COST_NAMES, *keyword.kwlist, "stream", "workspace", "kernel", "resident_clusters"}
# What NVRTC says of a source that has host code, or that includes a header of the host's.
NEEDS_NVCC = re.compile(r"open source file|host function|host variable|execution space|kernel launch|compiler: nvcc")


def write_starter(folder: Path) -> list[Path]:
    """Write a kernel that works as it is, and return its files."""
    files = {name: (STARTER / name).read_text() for name in (FILE_NAME, "kernel.cu", "reference.py", WORKLOAD)}
    files[FILE_NAME] = files[FILE_NAME].replace("name: NAME", yaml_text.pair("name", kernel_name(folder)))
    return create(folder, files)


def first_fault(folder: Path, gpu: GpuModel, problem: Problem) -> str | None:
    """Return why the default config of the kernel in a folder does not build or cannot launch, or else None."""
    try:
        manifest = load_manifest(folder / FILE_NAME)
        plan = make_plan(Case.nominal(manifest, problem, gpu), defaults(manifest, gpu.target)[0])
        built = launchable(plan, RequestBuilder().build, gpu)
    except (KernelctlError, IllegalConfig) as error:
        return str(error).removeprefix(f"{folder}/")
    return built if isinstance(built, str) else None


def without_advice(fault: str) -> str:
    """Return NVRTC's fault without its advice to use nvcc, for when that has been followed."""
    return re.sub(r"; [^;]*`compiler: nvcc`.*", "", fault)


def kernel_name(folder: Path) -> str:
    """Return the name of the kernel in a folder."""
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
