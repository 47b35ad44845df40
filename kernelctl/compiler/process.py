"""This module runs a compiler in a child process.

A compiler installs signal handlers, exits on some errors, crashes on some inputs and cannot be interrupted. In a child,
none of that reaches the application.
"""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from kernelctl.compiler import cache
from kernelctl.compiler.backends import BACKENDS
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.interface import CompileRequest
from kernelctl.compiler.limits import DEADLINE_VARIABLE, default_deadline
from kernelctl.errors import MachineError
from kernelctl.worker import Worker, WorkerDied, WorkerTimeout

MAX_ATTEMPTS = 5  # at one request, when the process keeps being killed
_INTERRUPTED = 4  # the status that NVRTC's own handler exits with, on SIGTERM or SIGINT


class _Child:
    """A `_Child` is the object that lives in the compiler's process."""

    def __init__(self, low_priority: bool) -> None:
        self._low_priority = low_priority

    def compile(self, request: CompileRequest, folder: Path | None) -> Cubin | CompileFailure:
        if self._low_priority:
            os.setpriority(os.PRIO_PROCESS, 0, 19)
        return BACKENDS[request.backend].compile(request, folder)


class CompilerProcess:
    """A `CompilerProcess` compiles one request at a time, and caches the results. It starts on the first request."""

    def __init__(self, deadline: float | None = None, low_priority: bool = False) -> None:
        self._deadline = deadline or default_deadline()
        self._worker = Worker(_Child, low_priority)
        self._is_closed = False

    def compile(self, request: CompileRequest) -> Cubin | CompileFailure:
        """Return the cubin, or why there is none. A timeout or a crash is not cached, so a later run tries again.

        If the process is killed from outside, the request starts again. If that keeps happening, it is a MachineError.
        """
        crashed = False
        for _ in range(MAX_ATTEMPTS):
            try:
                result = self._attempt(request)
            except WorkerTimeout:
                remedy = f"--compile-deadline or {DEADLINE_VARIABLE} raises the limit"
                return CompileFailure(f"compiling timed out after {self._deadline:g} s; {remedy}", is_cacheable=False)
            except WorkerDied as death:
                is_crash = not death.is_external and death.status != _INTERRUPTED
                if crashed and is_crash:  # a single SIGSEGV or SIGABRT may also have been sent from outside
                    return CompileFailure(f"the compiler crashed: {death}", is_cacheable=False)
                crashed, cause = is_crash, death
                if self._is_closed:
                    break
            else:
                cache.store(request.key, result)
                return replace(result, library_headers=())
        raise MachineError(
            f"the compiler keeps being killed from outside: {cause}; if memory ran out, lower --jobs or raise the limit"
        )

    def _attempt(self, request: CompileRequest) -> Cubin | CompileFailure:
        with ExitStack() as stack:
            folder = None
            if BACKENDS[request.backend].NEEDS_FOLDER:  # this process removes it, since the child may be killed
                folder = Path(stack.enter_context(TemporaryDirectory(prefix="kernelctl-", ignore_cleanup_errors=True)))
            return cast(
                "Cubin | CompileFailure", self._worker.call("compile", request, folder, deadline=self._deadline)
            )

    def close(self) -> None:
        """End the process. Another thread may be waiting in `compile`."""
        self._is_closed = True
        self._worker.stop()
