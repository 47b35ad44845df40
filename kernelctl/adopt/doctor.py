"""These checks say whether this machine can compile, tune and look up, and what to do where it cannot."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from kernelctl.compiler.backends import nvrtc
from kernelctl.device import driver
from kernelctl.device.context import context_for
from kernelctl.errors import InputError, KernelctlError, StorageError, naming_file
from kernelctl.files import KERNELS, cache_folder
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import FILE_NAME, load_manifest
from kernelctl.spec.tables.folders import SHIPPED, table_files, table_folders
from kernelctl.spec.tables.table import load_table, read_header
from kernelctl.spec.target import GpuModel, targets
from kernelctl.tuner.journal_file import JournalFile

LOW_DISK_BYTES = 1 << 30
PROBE_BYTES = 256 << 10  # written to see that a disk or a quota has room
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_HEADERS = {"cuda_bf16.h": "nvidia-cuda-runtime", "cuda/std/cstdint": "nvidia-cuda-cccl"}

Status = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class DoctorCheck:
    """A `DoctorCheck` is one line of what `doctor` prints. Every warning and failure has a remedy."""

    check: str
    status: Status
    detail: str
    remedy: str | None = None


def examine(table_folders: Sequence[Path], need_gpu: bool) -> list[DoctorCheck]:
    """Return the outcome of every check. `tune` is taken to write to the first folder of tables."""
    output = _tables_output(table_folders[0]) if table_folders else []
    device, gpu = _device("failed" if need_gpu else "warning")
    return [*device, *_compiler(), _cache(), *_tables(table_folders, gpu), *output]


def _device(if_absent: Status) -> tuple[list[DoctorCheck], GpuModel | None]:
    meanwhile = "Only measuring and calling kernels need a GPU."
    try:
        driver.start()
    except KernelctlError as error:
        remedy = "Install driver 580 or later; check CUDA_VISIBLE_DEVICES, and in a container, `--gpus all`."
        return [DoctorCheck("driver", if_absent, str(error), f"{remedy} {meanwhile}")], None
    found = DoctorCheck("driver", "ok", f"CUDA {driver.version()}")
    try:
        card = context_for().card
    except KernelctlError as error:
        remedy = "Choose a supported GPU that is free with CUDA_VISIBLE_DEVICES."
        return [found, DoctorCheck("GPU", if_absent, str(error), f"{remedy} {meanwhile}")], None
    return [found, DoctorCheck("GPU", "ok", f"{card.name} ({card.gpu.target}), tables in {card.gpu.name}")], card.gpu


def _compiler() -> Iterator[DoctorCheck]:
    try:
        for target in targets().values():
            nvrtc.check_supports(target)
    except KernelctlError as error:
        detail, _, remedy = str(error).partition("; run: ")
        yield DoctorCheck("NVRTC", "failed", detail, remedy or None)
        return
    yield DoctorCheck("NVRTC", "ok", f"{nvrtc.version()}, for {', '.join(targets())}")
    options = ["--no-cache", *(f"-I{folder}" for folder in nvrtc.include_folders())]
    broken = {
        header: package
        for header, package in _HEADERS.items()
        if not nvrtc.run(f"#include <{header}>\n".encode(), "probe.cu", {}, None, options).ok
    }
    if broken:
        packages = " ".join(f"'{package}==13.0.*'" for package in broken.values())
        yield DoctorCheck(
            "headers", "failed", f"cannot compile {', '.join(broken)}", f"pip install --force-reinstall {packages}"
        )
    else:
        yield DoctorCheck("headers", "ok", ", ".join(map(str, nvrtc.include_folders())))


def _cache() -> DoctorCheck:
    """Check that the cache folder can be written, and that no page or row of the journal is damaged."""
    try:
        with JournalFile() as journal:
            journal.check_all()
    except KernelctlError as error:
        return _failure("cache", "failed", error)
    folder = cache_folder()
    return _storage("cache", folder, "failed") or DoctorCheck("cache", "ok", _free_space(folder)[1])


def _storage(check: str, folder: Path, if_unwritable: Status) -> DoctorCheck | None:
    """Return what is wrong with writing to a folder, or None if nothing is."""
    try:
        with naming_file(folder), tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(PROBE_BYTES))
            probe.flush()
            os.fsync(probe.fileno())
    except StorageError as error:
        return _failure(check, "failed" if error.errno in _NO_ROOM else if_unwritable, error)
    free, detail = _free_space(folder)
    return DoctorCheck(check, "warning", detail, "Free some space on that disk.") if free < LOW_DISK_BYTES else None


def _free_space(folder: Path) -> tuple[int, str]:
    free = shutil.disk_usage(folder).free
    return free, f"{folder}, with {free / (1 << 30):.1f} GiB free"


def _failure(check: str, status: Status, error: KernelctlError) -> DoctorCheck:
    """Return the check for an error whose message ends in its remedy."""
    detail, has_remedy, remedy = str(error).rpartition("; ")
    if not has_remedy:
        return DoctorCheck(check, status, str(error), "Upgrade kernelctl, or set KERNELCTL_CACHE to another folder.")
    return DoctorCheck(check, status, detail, f"{remedy[0].upper()}{remedy[1:]}.")


def _tables_output(folder: Path) -> list[DoctorCheck]:
    """Check the folder that `tune` writes to. It may be read-only on purpose, on a machine that only looks up."""
    if not os.path.isdir(folder) or folder.resolve() == SHIPPED:  # noqa: PTH112
        return []
    found = (_storage("tables", each, "warning") for each in (folder, *sorted(folder.glob("*/"))) if each.is_dir())
    return list(islice(filter(None, found), 1))


def _tables(folders: Sequence[Path], gpu: GpuModel | None) -> Iterator[DoctorCheck]:
    sound: list[Path] = []
    for folder in folders:
        try:
            paths = table_files(table_folders([folder]))
        except InputError as error:
            yield DoctorCheck("tables", "failed", str(error), "Correct its name or its permissions, or tune into it.")
            continue
        for path in paths:
            try:
                _read(path, is_shipped=folder == SHIPPED)
                sound.append(path)
            except InputError as error:
                remedy = "Mend the file, or replace outdated entries with `kernelctl tune --stale`."
                yield DoctorCheck("tables", "failed", str(error), remedy)
    models = sorted({path.parent.name for path in sound})
    detail = f"{len(sound)} can be read" + (f", for {', '.join(models)}" if models else "")
    if gpu and gpu.name not in models:
        yield DoctorCheck("tables", "warning", f"{detail}; none is for {gpu.name}", "Run `kernelctl tune` on this GPU.")
    else:
        yield DoctorCheck("tables", "ok", detail)


def _read(path: Path, is_shipped: bool) -> None:
    """Read a table, or only its header if its kernel is in no usual place, since a table does not say where that is."""
    nearby = [] if is_shipped else [Path("kernels", path.stem, FILE_NAME), Path(path.stem, FILE_NAME)]
    if found := next((each for each in (*nearby, KERNELS / path.stem / FILE_NAME) if each.is_file()), None):
        load_table(load_manifest(found), path)
    else:
        read_header(DocValue.read(path))
