"""This helper runs the command line as a user does, on the fake driver or on a GPU."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from support import TESTS
from support.fork_server import ForkedProcess

FORK_SERVER = "TESTS_FORK_SERVER"  # the environment variable that holds its address
BACKENDS = ["fake", pytest.param("gpu", marks=pytest.mark.gpu)]


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@dataclass
class Cli:
    """Runs the command line in a process of its own. `gpu` overrides the fake driver's settings."""

    fake: bool
    folder: Path

    def environment(self, **gpu):
        if not self.fake:
            return dict(os.environ)
        path = os.pathsep.join(filter(None, [str(TESTS / "fake"), os.environ.get("PYTHONPATH")]))
        return os.environ | {"PYTHONPATH": path, "FAKE_GPU": json.dumps(gpu), "TMPDIR": str(self.folder)}

    def start(self, *args, **gpu):
        command = [sys.executable, "-m", "kernelctl", *map(str, args)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A run in the background inherits an ignored SIGINT, which one at a terminal would not have.
        hear_interrupts = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, env=self.environment(**gpu), preexec_fn=hear_interrupts, **pipes)

    def __call__(self, *args, status=0, **gpu):
        if self.fake and "kill_parent_at_graph" not in gpu:
            process, stdout, stderr = self._run_forked(args, gpu)
        else:
            process = self.start(*args, **gpu)
            stdout, stderr = process.communicate()
        assert "Traceback" not in stderr, stderr
        assert process.returncode == status, stderr + stdout[-2000:]
        return Finished(process.returncode, stdout, stderr)

    def _run_forked(self, args, gpu):
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            command = ["-m", "kernelctl", *map(str, args)]
            process = ForkedProcess(
                os.environ[FORK_SERVER], command, self.environment(**gpu), stdout.fileno(), stderr.fileno()
            )
            process.wait()
            stdout.seek(0)
            stderr.seek(0)
            return process, stdout.read(), stderr.read()
