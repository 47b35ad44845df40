"""This back end compiles for NVIDIA's targets with NVRTC, as the installed wheels provide it."""

import mmap
import os
import re
import time
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin, read_resources
from kernelctl.compiler.diagnostics import failure_from_log, unless_unlinked
from kernelctl.compiler.include_trace import all_inside, captured_stderr, with_library_headers
from kernelctl.compiler.interface import CompileRequest
from kernelctl.compiler.standard_headers import STAND_INS
from kernelctl.compiler.supplement import OWN_FILES, Supplement
from kernelctl.errors import MachineError
from kernelctl.spec.target import Target

NEEDS_FOLDER = False

_INSTALL = "pip install 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-cccl==13.0.*'"
# Without a seed, names in anonymous namespaces carry the process id. Without --no-cache, NVRTC initialises CUDA.
_OPTIONS = ["--ptxas-options=-v", "--device-as-default-execution-space", "--frandom-seed=1", "--no-cache"]
_TRACE_INCLUDES = "-Xcudafe=--trace_includes"  # prints headers' names to stderr, and leaves the cubin as it is
_TOOLKIT_REDEFINITION = re.compile(r'^/.*/(.+)\(\d+\): warning #47-D: .* macro "(\w+)"', re.MULTILINE)
_BANNER = re.compile(rb"Cuda compilation tools, release [0-9.]+, V([0-9]+\.[0-9]+\.[0-9]+)")


@dataclass(frozen=True)
class Output:
    """An `Output` is what one run of NVRTC returned."""

    ok: bool
    log: str
    cubin: bytes = b""
    symbol: str = ""  # the entry's mangled name


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MachineError(f"NVRTC is not installed ({str(error).splitlines()[0]}); run: {_INSTALL}") from None
    return nvrtc


@cache
def version() -> str:
    """Return NVRTC's version. nvrtcVersion() omits the patch level, so that is read from the library's banner."""
    _, major, minor = _bindings().nvrtcVersion()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library = Path(str(load_nvidia_dynamic_lib("nvrtc").abs_path))
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as contents:
        found = _BANNER.search(contents, max(contents.find(b"Cuda compilation tools"), 0))  # find() is the faster scan
        return f"nvrtc {found[1].decode()}" if found else f"nvrtc {major}.{minor}"


def check_supports(target: Target) -> None:
    """Raise MachineError if this NVRTC cannot build for the target."""
    if int(target.name[2:]) not in _bindings().nvrtcGetSupportedArchs()[1]:
        raise MachineError(f"{version()} cannot build for {target.name}; run: {_INSTALL}")


def installation() -> str:
    """Return nothing, since the version and the snapshot say all that decides a result."""
    return ""


def options(target: Target, debug: bool) -> list[str]:
    """Return the options that come before a variant's flags."""
    check_supports(target)
    return [f"-arch={target.arch}", *_OPTIONS, *(["-DKERNELCTL_DEBUG=1", "-lineinfo"] if debug else ["-DNDEBUG"])]


@cache
def include_folders() -> tuple[Path, ...]:
    """Return the folders of the CUDA runtime's headers and of CCCL's."""
    return header_folders("cudart", "cccl")


def header_folders(*libraries: str) -> tuple[Path, ...]:
    """Return the folders of the headers of those of NVIDIA's libraries that are installed."""
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(dict.fromkeys(Path(folder) for name in libraries if (folder := find_nvidia_header_directory(name))))


def stand_in_headers() -> Mapping[str, str]:
    """Return the text of each standard header that NVRTC lacks."""
    return STAND_INS


def compile(request: CompileRequest, folder: Path | None) -> Cubin | CompileFailure:
    """Compile a request. NVRTC installs signal handlers that exit the process, so call this only in a child."""
    os.environ.pop("NVRTC_APPEND_FLAGS", None)  # it is no part of the cache key
    flags = [*request.options, *(f"-I{each}" for each in request.include_folders), _TRACE_INCLUDES]
    started, supplement = time.time_ns(), Supplement()
    while True:
        headers = supplement.headers() | request.sources.headers
        with captured_stderr() as trace, chdir("/"):  # -lineinfo records the working directory
            output = run(supplement.prelude() + request.text, request.sources.name, headers, request.entry, flags)
        if output.ok or not supplement.add_what_is_missing(output.log):
            break
    result, opened = _result(request, output), set(trace) - headers.keys()
    if not all_inside(opened, request.include_folders):
        return replace(result, is_cacheable=False)
    if not supplement and output.ok:
        return result
    # The snapshot does not cover the toolkit's headers that a supplement brings in.
    brought_in = sorted(Path(name) for name in opened if name.startswith("/")) if supplement else []
    return with_library_headers(result, [*OWN_FILES, *brought_in], started)


def _result(request: CompileRequest, output: Output) -> Cubin | CompileFailure:
    """Return the cubin in NVRTC's output, or why it has none that can be used."""
    if not output.ok:
        return failure_from_log(output.log, request.entry, is_nvrtc=True)
    for header, macro in _TOOLKIT_REDEFINITION.findall(output.log):
        if any(define.startswith(f"{macro}=") for define in request.defines):
            return CompileFailure(f"the toolkit's {header} overrides the manifest's {macro}; rename it", output.log)
    if not output.cubin:
        return CompileFailure("the flags make NVRTC emit no machine code; remove -dlto or -arch=compute_*")
    image = _without_paths(output.cubin, request.include_folders)
    return unless_unlinked(Cubin(image, read_resources(output.cubin, output.symbol, output.log)))


def _without_paths(image: bytes, folders: tuple[Path, ...]) -> bytes:
    """Return a cubin in which slashes blank out the toolkit's folders, which -lineinfo records."""
    for path in sorted(map(os.fsencode, folders), key=len, reverse=True):
        image = image.replace(path, b"/" * len(path))
    return image


def run(source: bytes, name: str, headers: dict[str, bytes], entry: str | None, flags: list[str]) -> Output:
    """Run NVRTC once, in this process, with exactly these inputs."""
    nvrtc = _bindings()
    names = list(map(os.fsencode, headers))
    _, program = nvrtc.nvrtcCreateProgram(source, os.fsencode(name), len(names), list(headers.values()), names)

    def fetch(what: str) -> bytes:
        buffer = bytes(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        if len(buffer) > 1:
            getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer

    try:
        if entry:
            nvrtc.nvrtcAddNameExpression(program, entry.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            is_explained = log and status.name in ("NVRTC_ERROR_COMPILATION", "NVRTC_ERROR_INVALID_OPTION")
            return Output(False, log if is_explained else f"{log}\n{status.name}".strip())
        symbol = nvrtc.nvrtcGetLoweredName(program, entry.encode())[1].decode() if entry else ""
        return Output(True, log, fetch("CUBIN"), symbol)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
