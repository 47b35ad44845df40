"""This server starts `python -m MODULE` by forking a process that has already imported kernelctl.

A test of the command line starts about four interpreters, and importing took most of their time. A forked one is still
a real process, with its own environment, working directory, signals and exit status. It is not a child of the process
that asked for it, so tests of parents and children start theirs with `subprocess`.
"""

import atexit
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

FAKE = str(Path(__file__).parents[1] / "fake")


def start_server(address):
    """Return the server's process, which ends when its standard input is closed."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(64)
        return subprocess.Popen(
            [sys.executable, "-P", __file__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # threads do not survive a fork
        )


def forking_subprocess(address):
    """Return a stand-in for the `subprocess` module, whose Popen asks the server."""
    return SimpleNamespace(**vars(subprocess) | {"Popen": lambda *args, **keys: ForkedProcess(address, *args, **keys)})


class ForkedProcess:
    """This is as much of Popen as `Worker` and the tests use. `stdout` and `stderr` are file descriptors."""

    def __init__(self, address, args, env, stdout=1, stderr=2, pass_fds=(), **_):
        self.returncode, self._lock = None, threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)
        socket.send_fds(self._socket, [b"."], [stdout, stderr, *pass_fds])
        self._socket.sendall(pickle.dumps((args[args.index("-m") + 1 :], dict(env), Path.cwd(), [1, 2, *pass_fds])))
        self.pid = self._receive()

    def _receive(self):
        return int.from_bytes(self._socket.recv(8, socket.MSG_WAITALL), "little", signed=True)

    def poll(self):
        with self._lock:
            if self.returncode is None and select.select([self._socket], [], [], 0)[0]:
                self._finish()
        return self.returncode

    def wait(self):
        with self._lock:
            if self.returncode is None:
                self._finish()
        return self.returncode

    def _finish(self):
        self.returncode = self._receive()
        self._socket.close()

    def kill(self):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _serve(listener):
    for name in ("cli.tune", "cli.build", "cli.bench", "cli.report", "cli.lookup", "cli.candidates"):
        importlib.import_module(f"kernelctl.{name}")
    importlib.import_module("cuda.bindings.driver")
    importlib.import_module("filelock")
    importlib.import_module("ml_dtypes")
    nvrtc = importlib.import_module("kernelctl.compiler.backends.nvrtc")
    nvrtc.include_folders()
    gc.freeze()  # or each child's first collection would copy all of these pages
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                _supervise(listener, connection)


def _supervise(listener, connection):
    """Fork the process that was asked for, and send back its id and then its exit status."""
    address = listener.getsockname()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    descriptors = socket.recv_fds(connection, 1, 16)[1]
    with connection.makefile("rb") as request:
        args, environment, folder, numbers = pickle.load(request)
    if not (pid := os.fork()):
        connection.close()
        _renumber(descriptors, numbers)
        _run(address, args, environment, folder)
    for descriptor in descriptors:
        os.close(descriptor)
    with suppress(OSError):
        connection.sendall(pid.to_bytes(8, "little"))
        connection.sendall(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(8, "little", signed=True))
    os._exit(0)


def _renumber(descriptors, numbers):
    spare = max(*descriptors, *numbers) + 1
    for index, descriptor in enumerate(descriptors):
        os.dup2(descriptor, spare + index)
        os.close(descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), spare + len(numbers))
    for index, number in enumerate([*numbers, 0]):
        os.dup2(spare + index, number)
        os.close(spare + index)


def _run(address, args, environment, folder):
    status = 1
    try:
        os.setpgid(0, 0)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
        sys.argv, sys.path[:0] = args, [*filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
        if FAKE in sys.path:
            importlib.import_module("fake_driver").FakeDriver(sys.modules["cuda.bindings.driver"]).install(setattr)
        sys.modules["kernelctl.worker"].subprocess = forking_subprocess(address)
        warnings.filterwarnings("ignore", ".*found in sys.modules after import of package")
        runpy.run_module(args[0], run_name="__main__")
        status = 0
    except SystemExit as ended:
        status = ended.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
