"""This back end compiles for AMD's targets with hipRTC, which is optional."""

import ctypes
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelctl.compiler.backends import nvrtc
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin, Resources, section
from kernelctl.compiler.diagnostics import failure_from_log
from kernelctl.compiler.include_trace import all_inside, captured_stderr
from kernelctl.compiler.interface import CompileRequest
from kernelctl.compiler.sources import ROOT
from kernelctl.errors import MachineError
from kernelctl.spec.target import Target

NEEDS_FOLDER = False

_INSTALL = "install ROCm or conda-forge's hip-runtime-amd, and set ROCM_PATH to its prefix"
_OPTIONS = ["-O3", "-std=c++17", "-fuse-cuid=none"]
_OWN_FOLDER = re.compile(r"\S*/comgr-\w+/(input|include)/")  # where hipRTC writes the snapshot and its own header
# These add options or include folders, and are no part of the cache key.
_IGNORED_VARIABLES = [
    "CPATH",
    "C_INCLUDE_PATH",
    "CPLUS_INCLUDE_PATH",
    "HIPRTC_COMPILE_OPTIONS_APPEND",
    "HIPRTC_LINK_OPTIONS_APPEND",
    "AMD_COMGR_DRIVER_OPTIONS_APPEND",
]


def _library_path() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib/libhiprtc.so")


def version() -> str:
    """Return the version in the library's file name, since hiprtcVersion() gives only that of its interface."""
    if not (path := _library_path()).exists():
        raise MachineError(f"AMD targets need hipRTC ({path} does not exist); {_INSTALL}")
    _msgpack()
    return "hiprtc " + path.resolve().name.partition(".so.")[2]


def installation() -> str:
    """Return nothing, since the version and the snapshot say all that decides a result."""
    return ""


def options(target: Target, debug: bool) -> list[str]:
    """Return the options that come before a variant's flags."""
    return [f"--offload-arch={target.arch}", *_OPTIONS, "-DKERNELCTL_DEBUG=1" if debug else "-DNDEBUG"]


def include_folders() -> tuple[Path, ...]:
    """Return CUDA's folders. HIP's headers are built in, but a portable source names CUDA's in its other branches."""
    return nvrtc.include_folders()


def stand_in_headers() -> Mapping[str, str]:
    """Return NVRTC's stand-ins, which also keep hipRTC from reading the host's standard headers of those names."""
    return nvrtc.stand_in_headers()


def compile(request: CompileRequest, folder: Path | None) -> Cubin | CompileFailure:
    """Compile a request. Some inputs crash hipRTC, so call this only in a child process."""
    for variable in _IGNORED_VARIABLES:
        os.environ.pop(variable, None)
    try:
        library = ctypes.CDLL(str(_library_path()))
    except OSError as error:
        raise MachineError(f"AMD targets need hipRTC ({error}); {_INSTALL}") from None
    program, symbol = ctypes.c_void_p(), ctypes.c_char_p()

    def strings(items: list[bytes]) -> Any:
        return (ctypes.c_char_p * len(items))(*items)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        if size.value:
            getattr(library, f"hiprtcGet{what}")(program, buffer)
        return buffer.raw[: size.value]

    name, headers = os.fsencode(request.sources.name.removeprefix(ROOT)), request.sources.headers
    texts, names = strings(list(headers.values())), strings(list(map(os.fsencode, headers)))
    library.hiprtcCreateProgram(ctypes.byref(program), request.text, name, len(headers), texts, names)
    try:
        library.hiprtcAddNameExpression(program, request.entry.encode())
        flags = strings(list(map(os.fsencode, [*request.options, "-H"])))
        with captured_stderr() as trace:  # -H prints each header's path after some dots
            status = library.hiprtcCompileProgram(program, len(flags), flags)
        opened = [line.lstrip(". ") for line in trace if line.startswith(".") and not _OWN_FOLDER.search(line)]
        is_tracked = all_inside(opened, [])
        if status or library.hiprtcGetLoweredName(program, request.entry.encode(), ctypes.byref(symbol)):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            log = _OWN_FOLDER.sub("", log)
            failure = failure_from_log(log or f"error: hipRTC failed with status {status}", request.entry)
            return failure if is_tracked else replace(failure, is_cacheable=False)
        if not (image := fetch("Code")):
            return CompileFailure("the flags make hipRTC emit no machine code; remove -fgpu-rdc")
        return Cubin(image, _read_resources(image, (symbol.value or b"").decode()), is_tracked)
    finally:
        library.hiprtcDestroyProgram(ctypes.byref(program))


def _read_resources(image: bytes, symbol: str) -> Resources:
    """Return what a kernel needs, according to the code object's metadata note."""
    note = section(image, ".note")
    name_size, size, _ = struct.unpack_from("<3I", note)
    start = 12 + -(-name_size // 4) * 4
    kernels = _msgpack().unpackb(note[start : start + size])["amdhsa.kernels"]
    kernel = next(each for each in kernels if each[".name"] == symbol)
    return Resources(
        symbol=symbol,
        registers=kernel[".vgpr_count"],
        static_shared=kernel[".group_segment_fixed_size"],
        spill_bytes=4 * kernel.get(".vgpr_spill_count", 0),
        stack_bytes=kernel[".private_segment_fixed_size"],
        barriers=0,
        max_threads=kernel[".max_flat_workgroup_size"],
        cluster=(),
        param_sizes=tuple(arg[".size"] for arg in kernel.get(".args", []) if "hidden" not in arg[".value_kind"]),
        notes=(),
    )


def _msgpack() -> Any:
    try:
        import msgpack
    except ImportError:
        raise MachineError("AMD targets need the extra kernelctl[hip]") from None
    return msgpack
