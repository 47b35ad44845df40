"""This module wraps streams, events and graphs. A stream is its raw handle."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kernelctl.device.driver import api, call

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


def new_stream() -> int:
    """Return a new stream, which does not wait for the legacy default stream."""
    return int(call("cuStreamCreate", api().CUstream_flags.CU_STREAM_NON_BLOCKING))


def synchronize(stream: int) -> None:
    """Wait until a stream has finished its work."""
    call("cuStreamSynchronize", stream)


def capture_id(stream: int) -> int | None:
    """Return the id of the capture that a stream is in, if any. No two captures have the same id."""
    status, identity, *_ = call("cuStreamGetCaptureInfo", stream)
    return int(identity) if status else None


def order_after(stream: int, earlier: int) -> None:
    """Make `stream` wait for the work that is in `earlier` now."""
    event = call("cuEventCreate", api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    call("cuEventRecord", event, earlier)
    call("cuStreamWaitEvent", stream, event, 0)
    call("cuEventDestroy", event)


@contextmanager
def ordered_with(stream: int, others: Iterable[int]) -> Iterator[None]:
    """Put the work that is enqueued on `stream` inside the block after the others' work so far, and before the rest."""
    others = set(others) - {stream}
    if others and capture_id(stream) is not None:  # a graph cannot wait for work outside it
        others = {other for other in others if capture_id(other) is not None}
    for other in others:
        order_after(stream, other)
    yield
    for other in others:
        order_after(other, stream)


class Event:
    """An `Event` marks a point in a stream, for timing."""

    def __init__(self) -> None:
        self._handle = call("cuEventCreate", 0)

    def record(self, stream: int) -> None:
        call("cuEventRecord", self._handle, stream)

    def microseconds_since(self, earlier: "Event") -> float:
        return 1000 * float(call("cuEventElapsedTime", earlier._handle, self._handle))


class Graph:
    """A `Graph` is an instantiated CUDA graph of all that `work` puts on a stream."""

    def __init__(self, stream: int, work: Callable[[], object]) -> None:
        call("cuStreamBeginCapture", stream, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            work()
        except BaseException:
            api().cuStreamEndCapture(stream)
            raise
        graph = call("cuStreamEndCapture", stream)
        self._executable: Any = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)
        call("cuGraphUpload", self._executable, stream)

    def launch(self, stream: int) -> None:
        call("cuGraphLaunch", self._executable, stream)

    def destroy(self) -> None:
        call("cuGraphExecDestroy", self._executable)
