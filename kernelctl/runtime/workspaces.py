"""The workspaces that kernelctl provides when the caller does not."""

import threading

from kernelctl.device import memory
from kernelctl.device.commands import enqueue, set_bytes
from kernelctl.device.streams import PER_THREAD_STREAM, capture_id
from kernelctl.spec.plan import COUNTER_BYTES

# Held while a call that uses a workspace is enqueued, so that two threads on one stream do not interleave theirs.
in_use = threading.Lock()

_workspaces: dict[tuple[int | None, ...], tuple[int, int]] = {}


def workspace_for(context_id: int, stream: int, size: int) -> int:
    """One for each stream, and for each graph that the stream is captured into. Call it with `in_use` held.

    None is ever freed: a graph, or work still in flight, may be using it. Sizes are powers of two, so the outgrown
    ones add up to less than the current one.
    """
    thread = threading.get_ident() if stream == PER_THREAD_STREAM else None
    key = (context_id, stream, thread, capture_id(stream))
    address, room = _workspaces.get(key, (0, 0))
    if room < size:
        room = 1 << (size - 1).bit_length()
        address = memory.allocate(room)
        enqueue([set_bytes(address, 0, COUNTER_BYTES, stream)])
        _workspaces[key] = (address, room)
    return address
