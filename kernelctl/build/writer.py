"""Writing a bundle, so that it is the same bytes anywhere and a reader sees the old one or the new one."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelctl.build.bundled_kernel import BundledKernel
from kernelctl.build.cpp.header import BANNER, render_header
from kernelctl.compiler.request import compiler_for
from kernelctl.errors import InputError
from kernelctl.files import digest, locked, write_atomically
from kernelctl.runtime.bundle import FORMAT, INDEX, contents_hash
from kernelctl.spec.target import targets

HEADER = "kernelctl.h"
_CUBIN = re.compile(r"cubins/[0-9a-f]{16}\.cubin")


def write_bundle(folder: Path, kernels: Sequence[BundledKernel], namespace: str, fast: bool) -> None:
    """Cubins are named by their contents, so the new ones sit beside the old until the index is swapped."""
    cubins = {f"cubins/{cubin.hash}.cubin": cubin.image for kernel in kernels for cubin in kernel.cubins.values()}
    for_cuda = [part for kernel in kernels if (part := kernel.for_cuda()).coverage]
    header = render_header(for_cuda, namespace, fast).encode() if for_cuda else None
    index = {
        "format": FORMAT,
        "targets": {covered.target: _about(covered.target) for kernel in kernels for covered in kernel.coverage},
        "fast": fast,
        "kernels": {kernel.manifest.name: _describe(kernel) for kernel in kernels},
        "files": {name: digest(image) for name, image in sorted(cubins.items())},
    }
    index["sha256"] = contents_hash(index)
    with locked(folder):
        if (folder / HEADER).exists() and not (folder / HEADER).read_bytes().startswith(BANNER.encode()):
            raise InputError(f"{folder / HEADER} was not written by kernelctl; move it, or choose another --out")
        for name, image in cubins.items():
            write_atomically(folder / name, image)
        if header:
            write_atomically(folder / HEADER, header)
        else:
            (folder / HEADER).unlink(missing_ok=True)
        write_atomically(folder / INDEX, json.dumps(index, indent=1).encode() + b"\n")
        for path in folder.glob("cubins/*.cubin"):
            name = f"cubins/{path.name}"
            if name not in cubins and _CUBIN.fullmatch(name) and digest(path.read_bytes()).startswith(path.stem):
                path.unlink()


def _about(target: str) -> dict[str, str]:
    return {"compiler": compiler_for(target), **({} if target in targets() else {"status": "compiled, never run"})}


def _describe(kernel: BundledKernel) -> dict[str, Any]:
    units = {
        unit.label: {"file": f"cubins/{cubin.hash}.cubin", "resources": cubin.resources.to_json()}
        for unit, cubin in kernel.cubins.items()
    }
    return {
        "manifest": kernel.manifest.document,
        "tables": [table.to_json() for table in kernel.tables],
        "coverage": [
            {"target": each.target, "choices": each.choices, "fallbacks": [c.to_json() for c in each.fallbacks]}
            for each in kernel.coverage
        ],
        "units": dict(sorted(units.items())),
    }
