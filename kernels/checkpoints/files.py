"""This module opens a checkpoint's files, in a folder or on the hub. It reads only JSON and safetensors."""

import json
import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.errors import InputError, MachineError, reading_input, unknown
from kernelctl.files.hub import hub_model

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OWN_CONFIGS = ("quantize_config.json", "quant_config.json")  # of AutoGPTQ, and of early AutoAWQ
_SMALL_FILES = ("config.json", "generation_config.json", "adapter_config.json", _INDEX, *_OWN_CONFIGS)
# Beside the one file of a model, these hold an adapter, or the same weights in another form.
_OTHER_FORMS = ("adapter_model*", "consolidated*", "model.*.safetensors", "model-*-of-*")
# The names that NumPy, with ml_dtypes, and torch give to the types of safetensors.
TYPE_NAMES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
}


class StoredTensor(NamedTuple):
    """A `StoredTensor` says what a tensor is, and where its bytes start."""

    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    path: Path
    offset: int

    def read(self, index: int | None = None) -> Array:
        """Return the values, or only those with this index along the first axis."""
        import ml_dtypes

        dtype = np.dtype(getattr(ml_dtypes, TYPE_NAMES[self.dtype], TYPE_NAMES[self.dtype]))
        shape = self.shape if index is None else self.shape[1:]
        size = math.prod(shape) * dtype.itemsize
        with reading_input():
            octets = np.fromfile(self.path, np.uint8, size, offset=self.offset + size * (index or 0))
        if len(octets) != size:
            raise InputError(f"{self.path}: the file has become shorter since it was opened")
        return octets.view(dtype).reshape(shape)


class CheckpointFiles:
    """A `CheckpointFiles` finds tensors by name. A shard is fetched and opened when it is first needed."""

    def __init__(self, source: str | Path) -> None:
        if not isinstance(source, (str, os.PathLike)):
            raise InputError(f"a checkpoint is a folder or a hub name, not a {type(source).__name__}")
        self.source = source
        self._on_hub = hub_model(source, "folder") if isinstance(source, str) else None
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        self.folder = self._fetch_first_files() if self._on_hub else Path(source)
        with reading_input():
            if not self.folder.is_dir():
                raise InputError(f"{source}: {'name its folder' if self.folder.exists() else 'no such folder'}")
            self.file_of = self._find_tensors()

    @cached_property
    def config(self) -> dict[str, Any]:
        """Return what config.json holds, if there is one."""
        return _read_object(self.folder / "config.json")

    @cached_property
    def sections(self) -> list[dict[str, Any]]:
        """Return the config and each object inside it, such as those of a multimodal model's parts."""
        found = [self.config]
        for section in found:
            found += [value for value in section.values() if isinstance(value, dict)]
        return found

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Return the quantisation settings. The quantiser's own file overrides those in config.json."""
        nested = self.config.get("text_config")
        found = self.config.get("quantization_config") or self.config.get("compression_config")
        found = found or (isinstance(nested, dict) and nested.get("quantization_config")) or {}
        if not isinstance(found, dict):
            raise InputError(f"{self.folder / 'config.json'}: quantization_config must be an object")
        for name in _OWN_CONFIGS:
            found = found | _read_object(self.folder / name)
        return found

    @cached_property
    def members(self) -> dict[str, list[str]]:
        """Return the last names of the tensors that each module has."""
        found: dict[str, list[str]] = {}
        for name in self.file_of:
            module, _, last = name.rpartition(".")
            found.setdefault(module, []).append(last)
        return found

    def stored(self, name: str) -> StoredTensor:
        """Return a tensor's type, shape and place."""
        if name not in self.file_of:
            raise InputError(f"{self.source}: {unknown('tensor', name, self.file_of)}")
        if (found := self._header(file := self.file_of[name]).get(name)) is None:
            raise InputError(f"{self.source}: {name} is missing from {file}, where the index puts it")
        if found.dtype not in TYPE_NAMES:
            raise InputError(f"{self.source}: {name} has the type {found.dtype}, which cannot be read")
        return found

    def _fetch_first_files(self) -> Path:
        """Return the hub's cached folder, with the configs, and with the tensors unless an index lists them."""
        assert self._on_hub
        name, revision = self._on_hub
        with self._on_hub.fetching("the checkpoint") as hub:
            folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(_SMALL_FILES)))
            if not (folder / _INDEX).exists():  # the folder's name is its commit
                hub.snapshot_download(name, revision=folder.name, allow_patterns="*.safetensors", ignore_patterns="*/*")
        return folder

    def _find_tensors(self) -> dict[str, str]:
        """Return the file of each tensor, from the index or else from the header of every file."""
        is_whole = (self.folder / _WHOLE).exists()
        if (index := self.folder / _INDEX).exists():
            names = _read_object(index).get("weight_map")
            if not isinstance(names, dict) or not all(isinstance(f, str) and Path(f).name == f for f in names.values()):
                raise InputError(f"{index}: weight_map must map tensors to the names of files beside it")
            if not is_whole or _WHOLE in names.values():
                return names
            # Saving a model unsharded deletes its old shards, but leaves their index.
            if any((self.folder / file).exists() for file in set(names.values())):
                raise InputError(f"{self.source} has both {_WHOLE} and the shards of {_INDEX}; delete the older")
        files: dict[str, str] = {}
        for path in sorted(self.folder.glob("[!.]*.safetensors")):  # macOS leaves hidden twins in archives
            if is_whole and any(map(path.match, _OTHER_FORMS)):
                continue
            for name in self._header(path.name):
                if files.setdefault(name, path.name) != path.name:
                    raise InputError(f"{self.source}: {name} is in both {files[name]} and {path.name}")
        if not files:
            raise InputError(f"{self.source}: no tensors in .safetensors files; pickles (.bin, .pt) are never loaded")
        return files

    def _header(self, file: str) -> dict[str, StoredTensor]:
        if file not in self._headers:
            if self._on_hub and not (self.folder / file).exists():
                with self._on_hub.fetching(file) as hub:
                    hub.hf_hub_download(self._on_hub.name, file, revision=self.folder.name)
            self._headers[file] = _read_header(self.folder / file)
        return self._headers[file]


def _read_header(path: Path) -> dict[str, StoredTensor]:
    """Return a file's tensors. The library checks the header, but cannot give NumPy the narrow floats."""
    try:
        import safetensors
    except ImportError:
        raise MachineError("reading checkpoints needs safetensors: install kernelctl[checkpoints]") from None
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    except (safetensors.SafetensorError, OSError) as error:
        is_pointer = path.is_file() and path.stat().st_size < 1024 and b"git-lfs" in path.read_bytes()
        cause = "it is only a Git LFS pointer; run `git lfs pull`" if is_pointer else error
        raise InputError(f"{path}: cannot be read as safetensors: {cause}") from None
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(entry["dtype"], tuple(entry["shape"]), path, start + entry["data_offsets"][0])
        for name, entry in header.items()
    }


def _read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, OSError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path}: expected a JSON object")
    return found
