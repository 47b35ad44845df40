"""This module runs an object in a child process, so that a crash or a hang costs one call and not the run."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kernelctl.errors import KernelctlError

START_DEADLINE = 120.0  # seconds for the interpreter, the imports and a first CUDA context
_POLL_INTERVAL = 0.05  # seconds

# A process gets these signals for what it did itself. Any other was sent to it.
_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP}

_Child = tuple[subprocess.Popen[bytes], Connection]


class WorkerDied(KernelctlError):
    """The child process ended during a call.

    `is_external` says that it was killed from outside, by a user, a job scheduler or the out-of-memory killer. Its
    death then says nothing about the work that it was doing.
    """

    def __init__(self, message: str, is_external: bool = False, status: int | None = None) -> None:
        super().__init__(message)
        self.is_external = is_external
        self.status = status  # what the child exited with; None if a signal ended it


class WorkerTimeout(KernelctlError):
    """The child process was killed for missing a deadline."""


class Worker:
    """A `Worker` calls methods of `factory(*args)` in a child process.

    The child starts on the first call, and again on the next call after it is lost.
    """

    def __init__(self, factory: Callable[..., object], *args: object) -> None:
        self._recipe = (factory, *args)
        self._child: _Child | None = None

    @property
    def running(self) -> bool:
        """Return whether the child has been started, and not found dead or stopped since."""
        return self._child is not None

    def call(self, method: str, *args: object, deadline: float) -> Any:
        """Return the method's result. Time during which either process is suspended does not count as late."""
        process, connection = self._child or self._start()
        try:
            _send(connection, (method, args))
            if not _wait_for_reply(connection, process.pid, deadline):
                self.stop()
                raise WorkerTimeout(f"no result within {deadline:g} s")
            result, error = connection.recv()
        except (EOFError, OSError):
            self.stop()
            raise _death(process.wait()) from None
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        """Kill the child, if there is one, and the processes that it started."""
        child, self._child = self._child, None
        if child:
            with suppress(ProcessLookupError):
                os.killpg(child[0].pid, signal.SIGKILL)
            child[0].kill()
            child[0].wait()

    def _start(self) -> _Child:
        ours, theirs = Pipe()
        # The child gets the parent's import path, a process group of its own (Ctrl-C is the parent's to handle),
        # and stderr for its stdout (the parent's stdout may be carrying JSON).
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,
            process_group=0,
        )
        theirs.close()
        self._child = (process, ours)
        try:
            self.call("__init__", *self._recipe, deadline=START_DEADLINE)
        except BaseException:
            self.stop()
            raise
        return process, ours


def _send(connection: Connection, request: object) -> None:
    """Send a request. If the child is dead, raise OSError and deliver no SIGPIPE, which might end the application."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        connection.send(request)
    except OSError:
        signal.sigtimedwait([signal.SIGPIPE], 0)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait_for_reply(connection: Connection, pid: int, deadline: float) -> bool:
    """Return whether the child replied before it and this process had both been running for `deadline` seconds."""
    while deadline > 0:
        started = time.monotonic()
        if connection.poll(min(deadline, _POLL_INTERVAL)):
            return True
        if not _is_suspended(pid):
            # A poll that took much longer than was asked for means that this process was suspended.
            deadline -= min(time.monotonic() - started, 2 * _POLL_INTERVAL)
    return connection.poll()


def _is_suspended(pid: int) -> bool:
    """Return whether a process is stopped by a signal or a debugger."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    return False


def _death(status: int) -> WorkerDied:
    """Return the error for a child's exit status, which is negative for a signal."""
    if status >= 0:
        return WorkerDied(f"the worker process died (exit status {status})", status=status)
    name = {known.value: known.name for known in signal.Signals}.get(-status, f"signal {-status}")
    return WorkerDied(f"the worker process died ({name})", is_external=-status not in _CRASH_SIGNALS)


def _serve(connection: Connection) -> None:
    """Answer the parent's requests until it goes. The first request makes the object, and the rest call it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that it ends this process as any other signal does
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # so that printing to the terminal never suspends it
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        # The pipe closes when the parent dies, however it dies, and whatever the main thread is stuck in.
        try:
            while True:
                requests.put(connection.recv())
        except (EOFError, OSError):
            with suppress(ProcessLookupError):
                os.killpg(os.getpid(), signal.SIGKILL)  # this process, and any that it started
        except Exception:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    subject = None
    while True:
        method, args = requests.get()
        try:
            if method == "__init__":
                subject, result = args[0](*args[1:]), None
            else:
                result = getattr(subject, method)(*args)
            connection.send((result, None))
        except (KernelctlError, OSError) as error:
            connection.send((None, error))
        except Exception:
            connection.send((None, RuntimeError(f"in a worker process:\n{traceback.format_exc()}")))


if __name__ == "__main__":
    with suppress(ConnectionError):  # the parent ended while a reply was on its way
        _serve(Connection(int(sys.argv[1])))
    os._exit(1)
