"""This module stores a case's inputs and expected outputs as an .npz file, for `kernelctl run --data`.

An input or a scalar is stored under its name, and what an output `y` should be under `y_expected`.
"""

import io
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from kernelctl.api.host_tensors import widened
from kernelctl.device.host_arrays import Array
from kernelctl.errors import InputError, KernelctlError, reading_input, unknown
from kernelctl.files import cache_folder, write_atomically
from kernelctl.measure.case_data import CaseArrays, case_data_of
from kernelctl.measure.differences import CheckedOutput
from kernelctl.spec.problem import Case

EXPECTED, GOT = "_expected", "_got"
MAX_KEPT_BYTES = 4 << 30  # of these files; the oldest go first


def save_case_data(case: Case) -> Path | None:
    """Save the caller's data for a case in the cache, and return the file. Return None if there is none to save."""
    if not (data := case_data_of(case.manifest)):
        return None
    folder = cache_folder() / "failures"
    path = folder / f"{case.manifest.name}-{data.digest(case.problem)[:16]}.npz"
    with suppress(KernelctlError, OSError):
        if not path.exists():
            inputs, expected = data.arrays(case.problem)
            arrays: dict[str, Any] = {name: scalar.test for name, scalar in case.manifest.scalars.items()}
            arrays |= {name: widened(values) for name, values in inputs.items()}
            arrays |= {name + EXPECTED: widened(values) for name, values in expected.items()}
            folder.mkdir(0o700, parents=True, exist_ok=True)  # the tensors may be private
            _make_room(folder)
            write_atomically(path, _npz_bytes(arrays))
        return path
    return None


def dump_bytes(case: Case, inputs: Mapping[str, Array], outputs: Sequence[CheckedOutput], is_checked: bool) -> bytes:
    """Return the file for one launch. It also has what each output `y` came to, under `y_got`."""
    arrays: dict[str, Any] = {**{name: scalar.test for name, scalar in case.manifest.scalars.items()}, **inputs}
    for each in outputs:
        results = {each.name: each.expected, f"marks({each.name})": each.marks, f"scale({each.name})": each.scale}
        arrays |= {key + EXPECTED: values for key, values in results.items() if is_checked and values is not None}
        arrays[each.name + GOT] = each.got
    return _npz_bytes(arrays)


def _npz_bytes(arrays: dict[str, Any]) -> bytes:
    """Return the contents of an .npz file. Unlike `np.savez`, this takes arrays of any name."""
    with zipfile.ZipFile(contents := io.BytesIO(), "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)
    return contents.getvalue()


def load_case_data(path: Path, case: Case) -> tuple[CaseArrays, dict[str, Any]]:
    """Return the arrays and the scalars in a file. What a dump says that the outputs came to is passed over."""
    try:
        with reading_input(), np.load(path, allow_pickle=False) as archive:
            stored = dict(archive)
    except InputError:
        raise
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path}: not an .npz file of arrays") from None
    manifest = case.manifest
    results = [key for name in case.outputs for key in (name, f"marks({name})", f"scale({name})")]
    known = [
        *case.layouts,
        *manifest.scalars,
        *(key + EXPECTED for key in results),
        *(name + GOT for name in case.outputs),
    ]
    for name, values in stored.items():
        if name not in known:
            raise InputError(f"{path}: {unknown('array', name, known)}")
        if values.dtype.kind not in "biufc":
            raise InputError(f"{path}: {name} must hold numbers; store bf16 and FP8 as float32")
    inputs = {name: stored[name] for name in case.layouts if name in stored and manifest.tensors[name].role != "out"}
    expected = {key: stored[key + EXPECTED] for key in results if key + EXPECTED in stored}
    return CaseArrays(inputs, expected), {name: stored[name].tolist() for name in manifest.scalars if name in stored}


def _make_room(folder: Path) -> None:
    kept = 0
    for path in sorted(folder.glob("*.npz"), key=lambda each: -each.stat().st_mtime):
        if (kept := kept + path.stat().st_size) > MAX_KEPT_BYTES:
            path.unlink(missing_ok=True)
