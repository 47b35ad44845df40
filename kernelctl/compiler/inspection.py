"""This module builds cubins for a debugger or a profiler, and gets their PTX and SASS."""

import os
import subprocess
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from kernelctl.compiler import cache
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin, section
from kernelctl.compiler.process import CompilerProcess
from kernelctl.compiler.request import RequestBuilder
from kernelctl.compiler.sources import Snapshot
from kernelctl.errors import MachineError
from kernelctl.files import digest
from kernelctl.spec.plan import CompileUnit


def build_with_lines(
    unit: CompileUnit, debug: bool = False, device_debug: bool = False, deadline: float | None = None
) -> Cubin | CompileFailure:
    """Return a unit's cubin with line numbers that name the real files. `device_debug` compiles it with -G."""
    request = RequestBuilder(debug)(unit)
    options = [option for option in request.options if option != "-lineinfo"]
    request = replace(
        request, sources=_with_real_names(request.sources), options=(*options, "-G" if device_debug else "-lineinfo")
    )
    if cached := cache.fetch(request.key):
        return cached
    with closing(CompilerProcess(deadline)) as process:
        return process.compile(request)


def ptx_of(cubin: Cubin) -> bytes:
    """Return the PTX that a cubin with line numbers was assembled from. The cubin holds it, less its comments."""
    return section(cubin.image, ".nv_debug_ptx_txt").replace(b"\0", b"\n").strip() + b"\n"


def sass_of(cubin: Cubin) -> bytes:
    """Return a cubin's machine code as text, with the source's file and line before each run of instructions."""
    from cuda import pathfinder

    if not (program := pathfinder.find_nvidia_binary_utility("nvdisasm")):
        raise MachineError("SASS needs nvdisasm; run: pip install 'kernelctl[sass]'")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin.image)
        done = subprocess.run([program, "--print-code", "--print-line-info", path], capture_output=True)
    if done.returncode:
        raise MachineError(f"{program} failed: {os.fsdecode(done.stderr).strip()}")
    return done.stdout


def _with_real_names(sources: Snapshot) -> Snapshot:
    """Return a snapshot in which each file starts with a #line directive that gives its path."""
    files = {sources.name: sources.text, **sources.headers}
    for name, path in sources.paths.items():
        quoted = os.fsencode(path).replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
        files[name] = b'#line 1 "%s"\n' % quoted + files[name]
    new_hash = digest(ascii([sources.hash, *map(str, sources.paths.values())]))
    return replace(sources, text=files.pop(sources.name), headers=files, hash=new_hash)
