"""NVRTC and its headers, as the installed wheels provide them."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kernelctl.errors import MachineError
from kernelctl.spec.target import Target

_INSTALL = "pip install 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-cccl==13.0.*'"


@dataclass(frozen=True)
class Output:
    ok: bool
    log: str
    cubin: bytes = b""
    ptx: bytes = b""
    symbol: str = ""  # the entry's mangled name


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MachineError(f"NVRTC is not installed ({str(error).splitlines()[0]}); run: {_INSTALL}") from None
    return nvrtc


@cache
def include_folders() -> tuple[Path, ...]:
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(Path(folder) for name in ("cudart", "cccl") if (folder := find_nvidia_header_directory(name)))


@cache
def version() -> str:
    """Such as `nvrtc 13.0.88`. nvrtcVersion() omits the patch level, which the head of any PTX has."""
    ptx = run(b"", "empty.cu", {}, None, ["--no-cache"]).ptx
    found = re.search(rb"V([0-9]+\.[0-9]+\.[0-9]+)", ptx)
    return f"nvrtc {found[1].decode() if found else '.'.join(map(str, _nvrtc().nvrtcVersion()[1:]))}"


def check_supports(target: Target) -> None:
    if int(target.name[2:]) not in _nvrtc().nvrtcGetSupportedArchs()[1]:
        raise MachineError(f"{version()} cannot build for {target.name}; run: {_INSTALL}")


def run(source: bytes, name: str, headers: dict[str, bytes], entry: str | None, options: list[str]) -> Output:
    nvrtc = _nvrtc()
    names = [header.encode() for header in headers]
    _, program = nvrtc.nvrtcCreateProgram(source, name.encode(), len(names), list(headers.values()), names)

    def fetch(what: str) -> bytes:
        buffer = bytes(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        if len(buffer) > 1:
            getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer

    try:
        if entry:
            nvrtc.nvrtcAddNameExpression(program, entry.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            return Output(False, log or status.name)
        symbol = nvrtc.nvrtcGetLoweredName(program, entry.encode())[1].decode() if entry else ""
        return Output(True, log, fetch("CUBIN"), fetch("PTX"), symbol)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
