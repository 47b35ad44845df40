"""This module is `kernelctl.define`, which makes a kernel from a CUDA source and a manifest's keys."""

import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from shutil import rmtree
from typing import Any

from kernelctl.api.inference import complete_manifest, kernel_name
from kernelctl.api.manifest_files import map_paths
from kernelctl.api.saving import save_kernel
from kernelctl.errors import InputError
from kernelctl.files import cache_folder, digest, expand_home, write_atomically
from kernelctl.runtime.kernel import Kernel
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.manifest.reader import FILE_NAME, read_manifest
from kernelctl.spec.tensor_info import dtype_name

_CODE = re.compile(r"[\n;{]|#\s*include")  # no file's name is expected to have these


class DefinedKernel(Kernel):
    """A `DefinedKernel` is a kernel that `define` made. Its winners last as long as it does, unless it is saved."""

    def __init__(self, manifest: Manifest, is_named: bool) -> None:
        tables = Path(tempfile.mkdtemp(prefix="kernelctl-tables-"))
        weakref.finalize(self, _remove_tables, tables, os.getpid())
        super().__init__(JitStore(manifest, []), tables=[tables])
        self._is_named = is_named
        self._reference: Any = None  # the last that it was tuned with

    def save(self, folder: str | os.PathLike[str], *, tables: str | os.PathLike[str] | None = None) -> list[Path]:
        """Write the kernel as a folder that every command takes, and its winners as tables. Return the files.

        The folder gets a manifest, and copies of the source and the headers that it includes. It names the kernel,
        unless `define` was given a name. The tables go where `kernelctl tune` puts them: under `tables`, or
        KERNELCTL_TABLES, or ./profiles/tables. A file is replaced only if it is as an earlier `save` left it.
        """
        name = self._manifest.name if self._is_named else None
        return save_kernel(self._store, expand_home(Path(folder)), None if tables is None else Path(tables), name)


def define(source: str | os.PathLike[str], entry: str | None = None, **keys: Any) -> DefinedKernel:
    """Return a kernel, ready to call and to tune. `source` is a CUDA file's path, or CUDA code.

    The keys are those of kernel.yaml and of its one variant, such as `tensors`, `params`, `grid`, `block` and `args`.
    The name, the sizes, the scalars, the tolerance, `args` and, in a source with one kernel, `entry` may be left out.
    Paths are relative to the working directory. This does not touch the GPU.
    """
    keys = {key: _plain(key, value) for key, value in {"entry": entry, **keys}.items() if value is not None}
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"define: the source must be a path or CUDA code, not {type(source).__name__}")
    if "data" in keys:
        raise InputError("define: `data` is for kernels' folders; give `tune` a function that opens the files")
    if isinstance(source, str) and _CODE.search(source):
        stem = kernel_name(keys) or "kernel"
        keys["source"] = str(_cached(f"{stem}.cu", source) / f"{stem}.cu")
    else:
        keys["source"] = os.fspath(source)
    document = complete_manifest(map_paths(keys, lambda path, _: os.path.abspath(expand_home(path))))  # noqa: PTH100
    manifest = read_manifest(DocValue(document, "define"), Path.cwd())
    # `kernelctl run` repeats a failure from this folder.
    folder = _cached(FILE_NAME, yaml_text.block(manifest.document))
    return DefinedKernel(read_manifest(DocValue(manifest.document, "define"), folder), "name" in keys)


def _cached(name: str, text: str) -> Path:
    """Write a file into a folder of the cache that is named by its contents, and return that folder."""
    data = text.encode(errors="surrogateescape")
    folder = (cache_folder() / "defined" / digest(data)[:16]).resolve()
    write_atomically(folder / name, data)
    return folder


def _plain(key: str, value: Any) -> Any:
    """Return a Python value as YAML would hold it."""
    if isinstance(value, Mapping):
        return {name: _plain(f"{key}.{name}", each) for name, each in value.items()}
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _plain(key, value.tolist())
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, type) or type(value).__name__.lower().endswith("dtype"):
        return dtype_name(getattr(value, "__name__", value))
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [_plain(key, each) for each in (sorted(value) if isinstance(value, set | frozenset) else value)]
    advice = "write it as an expression in text, such as 'cdiv(n, BLOCK)'" if callable(value) else "expected plain data"
    advice = "pass a Python function to `kernelctl.tune` instead" if key in ("reference", "inputs") else advice
    raise InputError(f"define: {key} is a {type(value).__name__}; {advice}")


def _remove_tables(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves them to its parent
        rmtree(folder, ignore_errors=True)
