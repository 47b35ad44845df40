"""This module carries a case to a machine that has none of its files.

The hooks, the modules that they import and the manifest's `data` are copied under a root folder there, and each path
in a request is moved under that root. No CUDA source travels: the configs and the reference arrive compiled.
"""

import io
import pickle
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from kernelctl.compiler.request import RequestBuilder
from kernelctl.errors import InputError
from kernelctl.files import read_input
from kernelctl.measure.worker.gpu_worker import Precompiled
from kernelctl.spec.manifest.hook_dependencies import hook_dependencies, verification_hooks
from kernelctl.spec.manifest.model import Candidate, Manifest, Variant
from kernelctl.spec.plan import units_of
from kernelctl.spec.problem import Case

MAX_BYTES = 64 << 20  # of one file


@lru_cache(maxsize=16)
def files_to_send(manifest: Manifest, run: object = None) -> dict[str, bytes]:
    """Return the files that a worker needs for a kernel, by absolute path.

    They are read once for each `run`, so that all its workers get the same.
    """
    home, paths = manifest.folder.resolve(), set()
    for hook in verification_hooks(manifest):
        found = hook_dependencies(hook)
        for path in (hook.file.parent.resolve() / hook.file.name, *found.own_modules.values()):
            paths.add(_refuse_link_out(path, [home, *(Path(folder).resolve() for folder in found.folders)]))
    for path in manifest.data:
        named = home / path.relative_to(manifest.folder) if path.is_relative_to(manifest.folder) else path
        paths.add(_refuse_link_out(named, [home]))
    return {str(path): read_input(path, MAX_BYTES) for path in sorted(paths)}


def _refuse_link_out(path: Path, folders: Iterable[Path]) -> Path:
    """Return the path, unless a symbolic link takes it to a file that is in none of the folders."""
    target = path.resolve()
    if any(part.is_symlink() for part in (path, *path.parents)) and not any(map(target.is_relative_to, folders)):
        raise InputError(
            f"{path}: a link leads out of the kernel's folder, to {target}, and --cluster sends no such file; "
            "replace the link with a copy"
        )
    return path


def compiled_reference(case: Case) -> Precompiled:
    """Return the cubins of a CUDA reference or a trusted config. A Python reference has none."""
    reference = case.manifest.reference
    judge = Candidate(reference, {}) if isinstance(reference, Variant) else reference
    units = units_of(case.manifest, judge, case.problem, case.gpu.target) if isinstance(judge, Candidate) else ()
    return {unit: RequestBuilder().build(unit) for unit in units}


def place(files: Mapping[str, bytes], root: Path) -> None:
    """Write the files that were sent under a worker's root folder."""
    for name, data in files.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def pack(request: object) -> bytes:
    """Pickle a request, with its paths absolute and marked for `unpack`."""

    class Packer(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return str(value.parent.resolve() / value.name) if isinstance(value, Path) else None

    Packer(buffer := io.BytesIO()).dump(request)
    return buffer.getvalue()


def unpack(packed: bytes, root: Path) -> Any:
    """Return the request that `pack` pickled, with its paths moved under the root."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, path: str) -> Path:
            return root / path.lstrip("/")

    return Unpacker(io.BytesIO(packed)).load()
