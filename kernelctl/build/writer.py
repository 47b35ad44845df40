"""This module writes a bundle. It is the same bytes on any machine, and a reader finds the old one or the new one."""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelctl.build.bundled_kernel import BundledKernel, TargetConfigs
from kernelctl.build.cpp.header import BANNER, render_header
from kernelctl.build.file_group import replace_together
from kernelctl.build.local_paths import without_local_paths
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.request import compiler_for
from kernelctl.errors import InputError, naming_file
from kernelctl.files import digest, locked, remove_drafts, write_atomically
from kernelctl.runtime.bundle import CUBIN_FILE, FORMAT, INDEX, contents_hash
from kernelctl.spec.fitted.storage import model_to_json
from kernelctl.spec.manifest.model import Candidate, Manifest
from kernelctl.spec.plan import units_of
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import targets

HEADER = "kernelctl.h"


def write_bundle(folder: Path, kernels: Sequence[BundledKernel], namespace: str, fast: bool) -> None:
    """Write the kernels' bundle to a folder, replacing any bundle there and leaving other files alone."""
    cubins = {_file_of(cubin): cubin.image for kernel in kernels for cubin in kernel.cubins.values()}
    for_cuda = [part for kernel in kernels if (part := kernel.for_cuda()).coverage]
    header = render_header(for_cuda, namespace, fast).encode() if for_cuda else None
    index = {
        "format": FORMAT,
        "targets": _targets_json(kernels),
        "fast": fast,
        "kernels": {kernel.manifest.name: _kernel_json(kernel) for kernel in kernels},
        "files": {name: digest(image) for name, image in sorted(cubins.items())},
    }
    index["sha256"] = contents_hash(index)
    with locked(folder):
        _replace_bundle(folder, json.dumps(index, indent=1).encode() + b"\n", header, cubins)


def _replace_bundle(folder: Path, index: bytes, header: bytes | None, cubins: dict[str, bytes]) -> None:
    """Write the files. Cubins are named by their contents, so new ones sit beside the old until the index changes."""
    if (old_header := _contents(folder / HEADER)) is not None and not old_header.startswith(BANNER.encode()):
        raise InputError(f"{folder / HEADER} was not written by kernelctl; move it, or choose another --out")
    added = [name for name in cubins if not (folder / name).exists()]
    remove_drafts(folder / "cubins")
    try:
        for name, image in cubins.items():
            if _contents(folder / name) != image:
                write_atomically(folder / name, image)
        replace_together(folder, {INDEX: index, HEADER: header})
    except BaseException:
        with suppress(OSError):
            if _contents(folder / INDEX) != index:
                _remove(folder / name for name in added)
        raise
    _remove(_unused_cubins(folder, cubins))


def _contents(path: Path) -> bytes | None:
    with naming_file(path), suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def _unused_cubins(folder: Path, used: Collection[str]) -> list[Path]:
    """Return the cubins of earlier builds. A file that is not named by its own hash is the user's."""
    unused = (path for path in folder.glob("cubins/*.cubin") if f"cubins/{path.name}" not in used)
    ours = (path for path in unused if CUBIN_FILE.fullmatch(f"cubins/{path.name}"))
    return [path for path in ours if digest(_contents(path) or b"").startswith(path.stem)]


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with naming_file(path):
            path.unlink(missing_ok=True)


def _file_of(cubin: Cubin) -> str:
    return f"cubins/{cubin.hash}.cubin"


def _targets_json(kernels: Sequence[BundledKernel]) -> dict[str, dict[str, str]]:
    """Return each target with the compilers that built its cubins."""
    compilers: dict[str, set[str]] = {each.target: set() for kernel in kernels for each in kernel.coverage}
    for candidate, _, target in (config for kernel in kernels for config in kernel.configs()):
        compilers.get(target, set()).add(compiler_for(target, candidate.variant))
    never_run = {"status": "compiled, never run"}
    return {
        target: {"compiler": ", ".join(sorted(names)), **({} if target in targets() else never_run)}
        for target, names in compilers.items()
    }


def _coverage_json(covered: TargetConfigs) -> dict[str, Any]:
    row: dict[str, Any] = {"target": covered.target, "choices": covered.choices}
    row["fallbacks"] = [each.to_json() for each in covered.fallbacks]
    row |= {"borrows": True} if covered.borrowed is not None else {}
    return row | ({"by_cost": model_to_json(model, model.gpu)} if (model := covered.cost_model) else {})


def _tables_json(manifest: Manifest, tables: Sequence[Table]) -> dict[str, Any]:
    return {"manifest": manifest.document, "tables": [table.to_json() for table in tables]}


def _kernel_json(kernel: BundledKernel) -> dict[str, Any]:
    shipped, plain, units = without_local_paths(kernel.manifest), kernel.plain, {}
    for candidate, choices, target in kernel.configs():
        as_shipped = Candidate(shipped.variants[candidate.variant.name], candidate.config)
        built = units_of(kernel.manifest, candidate, choices, target)
        for unit, shipped_unit in zip(built, units_of(shipped, as_shipped, choices, target), strict=True):
            cubin = kernel.cubins[unit]
            units[shipped_unit.label] = {"file": _file_of(cubin), "resources": cubin.resources.to_json()}
    return {
        **_tables_json(shipped, kernel.tables),
        **({"plain": _tables_json(without_local_paths(plain.manifest), plain.tables)} if plain else {}),
        "coverage": list(map(_coverage_json, kernel.coverage)),
        "units": dict(sorted(units.items())),
    }
