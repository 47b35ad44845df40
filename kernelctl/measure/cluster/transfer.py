"""Carrying a case to a machine that has none of its files.

The folders of its Python hooks are copied under a root there, and each path in a request is moved under that root.
No CUDA source travels: the configs and the reference arrive compiled.
"""

import io
import os
import pickle
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from kernelctl.compiler.request import RequestBuilder
from kernelctl.errors import InputError
from kernelctl.files import read_input
from kernelctl.measure.worker.gpu_worker import Precompiled
from kernelctl.spec.manifest.model import Candidate, Hook, Manifest, Variant
from kernelctl.spec.plan import units_of
from kernelctl.spec.problem import Case

MAX_FILES, MAX_BYTES = 10_000, 64 << 20  # of one folder


def hook_folders(manifest: Manifest) -> set[Path]:
    hooks = [manifest.inputs, manifest.reference, *(tensor.fill for tensor in manifest.tensors.values())]
    return {hook.file.parent.resolve() for hook in hooks if isinstance(hook, Hook)}


@cache
def files_under(folder: Path) -> dict[Path, bytes]:
    """All but the hidden ones, since a hook may import or open any. Read once, so that every worker gets the same."""
    files: dict[Path, bytes] = {}
    size = 0
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        for path in filter(Path.is_file, (Path(parent, name) for name in names if not name.startswith("."))):
            size += path.stat().st_size
            if len(files) >= MAX_FILES or size > MAX_BYTES:
                raise InputError(
                    f"{folder}: more than the {MAX_FILES:,} files or {MAX_BYTES >> 20} MiB that are sent to a "
                    "cluster's workers; move the kernel's Python files to a folder of their own"
                )
            files[path] = read_input(path, MAX_BYTES)
    return files


def compiled_reference(case: Case) -> Precompiled:
    reference = case.manifest.reference
    judge = Candidate(reference, {}) if isinstance(reference, Variant) else reference
    units = units_of(case.manifest, judge, case.problem, case.gpu.target) if isinstance(judge, Candidate) else ()
    return {unit: RequestBuilder().build(unit) for unit in units}


def place(files: Mapping[Path, bytes]) -> None:
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def pack(request: object) -> bytes:
    class Packer(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return str(value.parent.resolve() / value.name) if isinstance(value, Path) else None

    Packer(buffer := io.BytesIO()).dump(request)
    return buffer.getvalue()


def unpack(parcel: bytes, root: Path) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, path: str) -> Path:
            return root / path.lstrip("/")

    return Unpacker(io.BytesIO(parcel)).load()
