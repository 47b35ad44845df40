"""This module tells when the driver has finished with a graph that the application captured."""

import ctypes

from kernelctl.device.driver import api, call

_SEMAPHORE_BYTES = 64  # at least sizeof(sem_t)
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class GraphWatch:
    """A `GraphWatch` follows the graph that a stream is being captured into, with its clones and instantiations.

    The graph holds a CUDA user object, whose destructor the driver calls from a thread of its own. That destructor is
    C's `sem_post`, because a Python callback would need the GIL, and could come after the interpreter has gone.
    """

    def __init__(self, stream: int) -> None:
        cu = api()
        graph = call("cuStreamGetCaptureInfo", stream)[2]
        self._semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
        _libc.sem_init(self._semaphore, 0, 0)
        post = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value
        flags = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        user_object = call("cuUserObjectCreate", self._semaphore.value, post, 1, flags)
        move = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        call("cuGraphRetainUserObject", graph, user_object, 1, move)

    def is_destroyed(self) -> bool:
        """Return whether every copy of the graph is destroyed, and every launch of it has finished."""
        if self._semaphore and _libc.sem_trywait(self._semaphore) == 0:
            _libc.free(self._semaphore)
            self._semaphore = ctypes.c_void_p()
        return not self._semaphore
