"""Whether this machine can compile, tune and look up, and what to do where it cannot."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kernelctl.compiler.backends import nvrtc
from kernelctl.device import driver
from kernelctl.device.context import context_for
from kernelctl.errors import InputError, KernelctlError
from kernelctl.files import KERNELS, cache_folder
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import FILE_NAME, load_manifest
from kernelctl.spec.tables.folders import SHIPPED
from kernelctl.spec.tables.table import load_table, read_header
from kernelctl.spec.target import GpuModel, targets
from kernelctl.tuner.journal import Journal

LOW_DISK_BYTES = 1 << 30
_HEADERS = {"cuda_bf16.h": "nvidia-cuda-runtime", "cuda/std/cstdint": "nvidia-cuda-cccl"}

Status = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class DoctorCheck:
    check: str
    status: Status
    detail: str
    remedy: str | None = None


def examine(table_folders: Sequence[Path], need_gpu: bool) -> list[DoctorCheck]:
    device, gpu = _device("failed" if need_gpu else "warning")
    return [*device, *_compiler(), _cache(), *_tables(table_folders, gpu)]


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
    folder, remedy = cache_folder(), "Set KERNELCTL_CACHE to a folder that is writable and has room."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder), Journal():
            free = shutil.disk_usage(folder).free
    except OSError as error:
        return DoctorCheck("cache", "failed", f"{folder}: {error.strerror}", remedy)
    except KernelctlError as error:
        return DoctorCheck("cache", "failed", str(error).partition("; ")[0], f"Move the journal away. Or: {remedy}")
    detail = f"{folder}, with {free / (1 << 30):.1f} GiB free"
    return (
        DoctorCheck("cache", "warning", detail, remedy) if free < LOW_DISK_BYTES else DoctorCheck("cache", "ok", detail)
    )


def _tables(folders: Sequence[Path], gpu: GpuModel | None) -> Iterator[DoctorCheck]:
    sound: list[Path] = []
    for folder in folders:
        if not folder.is_dir():
            yield DoctorCheck(
                "tables", "warning", f"{folder}: no such folder", "Correct KERNELCTL_TABLES, or tune into it."
            )
        for path in sorted(folder.glob("*/*.yaml")):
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
    """A table does not say where its kernel is. Where that is in no usual place, only the header can be checked."""
    nearby = [] if is_shipped else [Path("kernels", path.stem, FILE_NAME), Path(path.stem, FILE_NAME)]
    if found := next((each for each in (*nearby, KERNELS / path.stem / FILE_NAME) if each.is_file()), None):
        load_table(load_manifest(found), path)
    else:
        read_header(DocValue.read(path))
