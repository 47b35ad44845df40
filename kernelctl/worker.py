"""An object that lives in a child process, so that a crash or a hang costs one call and not the run."""

import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from kernelctl.errors import KernelctlError

START_DEADLINE = 120.0  # seconds for the interpreter, the imports and a first CUDA context


class WorkerDied(KernelctlError):
    """The child crashed, or was killed from outside."""


class WorkerTimeout(KernelctlError):
    """The child was killed for missing a deadline."""


class Worker:
    """Calls methods of `factory(*args)` in a child, which starts on the first call and again after it is lost."""

    def __init__(self, factory: Callable[..., object], *args: object) -> None:
        self._recipe = (factory, args)
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    @property
    def running(self) -> bool:
        return self._child is not None

    def call(self, method: str, *args: object, deadline: float) -> Any:
        if not self.running:
            self._start()
        return self._exchange((method, args), deadline)

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child[0].kill()
            child[0].wait()

    def _start(self) -> None:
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
            self._exchange(self._recipe, START_DEADLINE)
        except BaseException:
            self.stop()
            raise

    def _exchange(self, request: object, deadline: float) -> Any:
        child = self._child
        if child is None:
            raise WorkerDied("the worker process was stopped")
        process, connection = child
        try:
            connection.send(request)
            if not connection.poll(deadline):
                self.stop()
                raise WorkerTimeout(f"no result within {deadline:g} s")
            result, error = connection.recv()
        except (EOFError, OSError):
            self.stop()
            status = process.wait()
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise WorkerDied(f"the worker process died ({cause})") from None
        if error is not None:
            raise error
        return result


def _serve(connection: Connection) -> None:
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        # The pipe closes when the parent dies, however it dies, and whatever the main thread is stuck in.
        try:
            while True:
                requests.put(connection.recv())
        except (EOFError, OSError):
            pass
        except Exception:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    subject = None
    while True:
        action, args = requests.get()
        try:
            if subject is None:
                subject, result = action(*args), None
            else:
                result = getattr(subject, action)(*args)
            connection.send((result, None))
        except (KernelctlError, OSError) as error:
            connection.send((None, error))
        except Exception:
            connection.send((None, RuntimeError(f"in a worker process:\n{traceback.format_exc()}")))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
