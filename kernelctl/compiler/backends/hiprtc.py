"""hipRTC, for AMD targets. It is optional, and runs in a child process, since some inputs crash it."""

import ctypes
import os
import struct
from functools import cache
from pathlib import Path
from typing import Any

from kernelctl.compiler.backends.nvrtc import Output
from kernelctl.compiler.cubin import Resources, section
from kernelctl.errors import MachineError
from kernelctl.worker import Worker

_INSTALL = "install ROCm or conda-forge's hip-runtime-amd, and set ROCM_PATH to its prefix"
_DEADLINE = 600.0


class _Hiprtc:
    def __init__(self) -> None:
        prefix = os.environ.get("ROCM_PATH") or "/opt/rocm"
        try:
            self._library = ctypes.CDLL(str(Path(prefix, "lib/libhiprtc.so")))
        except OSError as error:
            raise MachineError(f"AMD targets need hipRTC ({error}); {_INSTALL}") from None

    def version(self) -> str:
        """That of the library's file: hiprtcVersion() gives only its interface's."""
        return "hiprtc " + Path(self._library._name).resolve().name.partition(".so.")[2]

    def run(self, source: bytes, name: str, headers: dict[str, bytes], entry: str, options: list[str]) -> Output:
        library, program = self._library, ctypes.c_void_p()

        def strings(items: list[bytes]) -> Any:
            return (ctypes.c_char_p * len(items))(*items)

        def fetch(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(library, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value + 1)
            if size.value:
                getattr(library, f"hiprtcGet{what}")(program, buffer)
            return buffer.raw[: size.value]

        texts, names = strings(list(headers.values())), strings([header.encode() for header in headers])
        library.hiprtcCreateProgram(ctypes.byref(program), source, name.encode(), len(headers), texts, names)
        library.hiprtcAddNameExpression(program, entry.encode())
        status = library.hiprtcCompileProgram(program, len(options), strings([option.encode() for option in options]))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        symbol = ctypes.c_char_p()
        if status or library.hiprtcGetLoweredName(program, entry.encode(), ctypes.byref(symbol)):
            return Output(False, log or f"error: hipRTC failed with status {status}")
        return Output(True, log, fetch("Code"), symbol=(symbol.value or b"").decode())


def _in_child(method: str, *args: object) -> Any:
    worker = Worker(_Hiprtc)
    try:
        return worker.call(method, *args, deadline=_DEADLINE)
    finally:
        worker.stop()


@cache
def version() -> str:
    _msgpack()
    return str(_in_child("version"))


def run(source: bytes, name: str, headers: dict[str, bytes], entry: str, options: list[str]) -> Output:
    output: Output = _in_child("run", source, name, headers, entry, options)
    return output


def read_resources(image: bytes, symbol: str) -> Resources:
    """From the code object's metadata note."""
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
