"""This module cooperates with the profiler or the sanitizer that a process runs under."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelctl.device.driver import api


def is_sanitized() -> bool:
    """Return whether compute-sanitizer has loaded itself into this process. Ask once CUDA is initialised."""
    return b"libsanitizer-collection" in Path("/proc/self/maps").read_bytes()


def stop_profiling() -> None:
    """Tell any profiler to pass over the launches that follow. Without a profiler, this does nothing."""
    api().cuProfilerStop()


@contextmanager
def profiled() -> Iterator[None]:
    """Tell any profiler to record the launches that are made meanwhile."""
    api().cuProfilerStart()
    try:
        yield
    finally:
        stop_profiling()
