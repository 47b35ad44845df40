"""This module reads one layer's settings and tensors from a checkpoint folder. It opens only JSON and safetensors."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array, decode
from kernelctl.errors import InputError, MachineError, unknown
from kernelctl.spec.dtypes import DTYPES

FLOATS = ("F16", "BF16", "F32")
_OWN_CONFIGS = ("quantize_config.json", "quant_config.json")  # of AutoGPTQ, and of early AutoAWQ
_FIRST_TENSORS = ("qweight", "q_weight")


class Checkpoint:
    """A `Checkpoint` gives the tensors of one layer by their last names, such as `qweight`."""

    def __init__(self, folder: Path, layer: str) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder")
        self.folder, self.layer = folder, layer
        self._files = _tensor_files(folder)
        if not any(name.rpartition(".")[0] == layer for name in self._files):
            parts = [name.rpartition(".") for name in self._files]
            layers = [prefix for prefix, _, last in parts if last in _FIRST_TENSORS]
            raise InputError(f"{folder}: {unknown('layer', layer, layers)}")

    def has(self, name: str) -> bool:
        return f"{self.layer}.{name}" in self._files

    def error(self, name: str, message: str) -> InputError:
        return InputError(f"{self.folder}: {self.layer}.{name} {message}")

    def settings(self) -> dict[str, Any]:
        """Return the quantisation settings. The quantiser's own file overrides those in config.json."""
        found = _read_object(self.folder / "config.json").get("quantization_config") or {}
        if not isinstance(found, dict):
            raise InputError(f"{self.folder / 'config.json'}: quantization_config must be an object")
        for name in _OWN_CONFIGS:
            found |= _read_object(self.folder / name)
        return found

    def tensor(self, name: str, types: Sequence[str], shape: Sequence[int | None], why: str = "") -> Array:
        """Return a tensor, after checking its type, its shape, and that its floats are finite.

        An extent of None may be any above 0. `why` tells the user where the other extents come from.
        """
        if not self.has(name):
            raise self.error(name, "is missing")
        key = f"{self.layer}.{name}"
        with _open(self._files[key]) as file:
            if key not in file.keys():  # noqa: SIM118 - it is not a dict
                raise self.error(name, f"is missing from {self._files[key].name}, where the index puts it")
            stored = file.get_slice(key)
            dtype, extents = stored.get_dtype(), stored.get_shape()
            if dtype not in types:
                raise self.error(name, f"must be {' or '.join(types)}, not {dtype}")
            pairs = zip(extents, shape, strict=False)
            if len(extents) != len(shape) or 0 in extents or any(want not in (None, got) for got, want in pairs):
                wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
                raise self.error(name, f"must have shape [{wanted}]{why and f' ({why})'}, not {extents}")
            values: Array = (
                _read_bf16(self._files[key], key).reshape(extents) if dtype == "BF16" else file.get_tensor(key)
            )
        if dtype in FLOATS and not np.isfinite(values).all():
            raise self.error(name, "has a value that is not finite")
        return values


def _open(path: Path) -> Any:
    try:
        import safetensors
    except ImportError:
        raise MachineError("reading checkpoints needs safetensors: install kernelctl[checkpoints]") from None
    try:
        return safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path}: cannot be read as safetensors: {error}") from None


def _read_bf16(path: Path, key: str) -> Array:
    """Return a bf16 tensor as float32. The library has checked the header, but cannot give NumPy this type."""
    with path.open("rb") as file:
        begin, end = json.loads(file.read(int.from_bytes(file.read(8), "little")))[key]["data_offsets"]
        return decode(np.fromfile(file, "<u2", (end - begin) // 2, offset=begin), DTYPES["bf16"])


def _read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, OSError, RecursionError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path}: expected a JSON object")
    return found


def _tensor_files(folder: Path) -> dict[str, Path]:
    """Return the file of each tensor, from the index or else from the header of every file."""
    if (index := folder / "model.safetensors.index.json").exists():
        names = _read_object(index).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(f, str) and Path(f).name == f for f in names.values()):
            raise InputError(f"{index}: weight_map must map tensors to the names of files beside it")
        return {name: folder / file for name, file in names.items()}
    files: dict[str, Path] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118
                if files.setdefault(name, path) != path:
                    raise InputError(f"{folder}: {name} is in both {files[name].name} and {path.name}")
    if not files:
        raise InputError(f"{folder}: no tensors in .safetensors files; pickles (.bin, .pt) are never loaded")
    return files
