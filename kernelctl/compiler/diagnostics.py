"""This module finds the reason for a failure in a compiler's log."""

import re

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.missing_headers import remedy_for
from kernelctl.compiler.source_editor import OVERRIDE_ERROR
from kernelctl.compiler.sources import ROOT
from kernelctl.compiler.struct_checks import without_follow_on_errors

ENTRY_FILE = "__nv_name_map"  # NVRTC reports errors in the name of the entry as being in this file

# After one of these, the same request may yet succeed.
_NOT_FINAL = re.compile(
    r"out of memory|memory allocation failure|no space left|too many open files|failed to open libnvrtc"
    r"|open source file|file not found|No such file or directory"
    r"|NVRTC_ERROR_(OUT_OF_MEMORY|BUILTIN_OPERATION|INTERNAL_ERROR|CANCELLED)",
    re.IGNORECASE,
)


def failure_from_log(log: str, entry: str, is_nvrtc: bool = False) -> CompileFailure:
    """Return the failure that a log describes, with its first real error as the reason."""
    log = log.replace(ROOT, "")
    reason = _reason(without_follow_on_errors(log), entry)
    return CompileFailure(reason + remedy_for(reason, is_nvrtc), log, not _NOT_FINAL.search(log))


def unless_unlinked(cubin: Cubin) -> Cubin | CompileFailure:
    """Return the cubin, or a failure if it has symbols that only a linker could supply."""
    if missing := cubin.undefined_symbols:
        return CompileFailure(
            f"the cubin needs linking, which kernelctl does not do: it has the undefined symbols {', '.join(missing)}; "
            "define them in the source or its headers, and launch child kernels from the manifest's `launches`"
        )
    return cubin


def _reason(log: str, entry: str) -> str:
    if override := re.search(rf'^(\S.*?): .*?error.*?"({OVERRIDE_ERROR}[^"]*)"', log, re.MULTILINE):
        return f"{override[1]}: {override[2]}"
    if failed := re.search(r'static assertion failed(?: with "(.*)"|.*?\': (.*))', log):
        return f"static assertion failed: {failed[1] or failed[2]}"
    errors = [line for line in log.splitlines() if re.search(r"\b(error|fatal)\b *(#[0-9]+(-D)?)?:", line)]
    # An error in the source also loses the entry, which NVRTC reports first.
    first = min(errors, key=lambda line: ENTRY_FILE in line, default=log)
    first = " ".join(first.split())[:300]
    advice = "; if CUDA has a function of that name too, rename the kernel" * ("overloaded function" in first)
    return f"no kernel named {entry}: {first.partition('error: ')[2]}{advice}" if ENTRY_FILE in first else first
