"""This module keeps what calls can share only if they run in order: a workspace, and constant memory."""

import threading
import weakref
from contextlib import suppress

from kernelctl.device import memory
from kernelctl.device.commands import enqueue, set_bytes
from kernelctl.device.context import Context
from kernelctl.device.graph_watch import GraphWatch
from kernelctl.device.module import Function
from kernelctl.device.streams import PER_THREAD_STREAM, capture_id, synchronize
from kernelctl.errors import DriverError
from kernelctl.spec.plan import COUNTER_BYTES


class StreamResources:
    """A `StreamResources` belongs to one stream or, during a capture, to that stream's part of one graph.

    Hold `lock` while enqueueing a call that uses them, so that two threads do not interleave their commands.
    """

    def __init__(self, context: Context, stream: int) -> None:
        self.lock = threading.Lock()
        self.counters_are_zero = False  # whether the workspace's self-resetting regions will be when a call starts
        self.outputs: list[object] = []  # arrays that a graph writes, which must live as long as it does
        self._context, self._stream = context, stream
        self._workspaces: list[int] = []
        self._size = 0
        self._functions: dict[Function, Function] = {}

    def workspace(self, size: int) -> int:
        """Return the address of a workspace of at least this many bytes.

        An outgrown one is kept, since work in flight may be using it. Sizes are powers of two, so the outgrown ones
        add up to less than the current one.
        """
        if self._size < size:
            rounded = 1 << (size - 1).bit_length()
            self._workspaces.append(memory.allocate(rounded))
            self._size, self.counters_are_zero = rounded, False
        if not self.counters_are_zero:
            enqueue([set_bytes(self._workspaces[-1], 0, COUNTER_BYTES, self._stream)])
            self.counters_are_zero = True
        return self._workspaces[-1]

    def private_copy(self, function: Function) -> Function:
        """Return a copy of a function whose `__constant__` symbols no other stream or graph writes."""
        if function not in self._functions:
            self._functions[function] = function.acquire()
        return self._functions[function]

    def release(self) -> None:
        """Give everything back. Nothing on the GPU may be using it."""
        for function, copy in self._functions.items():
            function.release(copy)
        with suppress(DriverError), self._context.entered():  # the context may be gone already
            for address in self._workspaces:
                memory.free(address)


class _ThreadExit:
    """A `_ThreadExit` waits, as its thread ends, for that thread's default stream.

    A later thread may get the same identifier, and with it the same resources, but its stream is another.
    """

    def __init__(self, context: Context) -> None:
        weakref.finalize(self, self._wait, context).atexit = False

    @staticmethod
    def _wait(context: Context) -> None:
        with suppress(DriverError), context.entered():
            synchronize(PER_THREAD_STREAM)


_Key = tuple[int, int, int | None, int | None]  # context, stream, thread and capture
_resources: dict[_Key, StreamResources] = {}
_graphs: dict[_Key, GraphWatch] = {}
_lock = threading.Lock()
_this_thread = threading.local()


def resources_for(context: Context, stream: int) -> StreamResources:
    """Return the resources for work that is enqueued on a stream now. The context must be current."""
    thread = None
    if stream == PER_THREAD_STREAM:  # one handle for a different stream in each thread
        thread = threading.get_ident()
        if not hasattr(_this_thread, name := f"exit_{context.id}"):
            setattr(_this_thread, name, _ThreadExit(context))
    capture = capture_id(stream)
    key = (context.id, stream, thread, capture)
    if key not in _resources:
        with _lock:
            if key not in _resources:
                _release_destroyed_graphs()
                if capture is not None:
                    _graphs[key] = GraphWatch(stream)
                _resources[key] = StreamResources(context, stream)
    return _resources[key]


def _release_destroyed_graphs() -> None:
    """Release what destroyed graphs held. Freeing waits for the GPU, so a warm call never does this."""
    for key in [key for key, watch in _graphs.items() if watch.is_destroyed()]:
        del _graphs[key]
        _resources.pop(key).release()
