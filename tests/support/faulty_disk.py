"""This helper runs processes on a disk that fails, fills up or lacks locks. See tests/fake/faulty_disk.cpp."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import TESTS
from support.cli import FORK_SERVER, Cli, Finished
from support.fork_server import ForkedProcess, start_server

KILLED = -9


@contextmanager
def preloaded_server():
    """Yield the address of a fork server whose processes have the faulty disk."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        library = f"{folder}/faulty_disk.so"
        subprocess.run(["g++", "-shared", "-fPIC", "-o", library, TESTS / "fake/faulty_disk.cpp", "-ldl"], check=True)
        patch.setenv("LD_PRELOAD", library)
        with start_server(f"{folder}/socket"):
            patch.undo()
            yield f"{folder}/socket"


class FaultyDisk:
    """A `FaultyDisk` is the test's working directory, which holds the cache too."""

    def __init__(self, server, folder, monkeypatch):
        self._server, self._outside, self.root = server, folder, folder.resolve() / "disk"
        self.lacks = ""
        self.root.mkdir()
        (folder / "cache").rename(self.root / "cache")
        monkeypatch.setenv("KERNELCTL_CACHE", str(self.root / "cache"))
        monkeypatch.chdir(self.root)

    def start(self, module, *args, stdout=1, stderr=2, **settings):
        """Start `python -m module` on the fake driver."""
        environment = Cli(True, self._outside).environment() | {FORK_SERVER: self._server}
        environment["PYTHONPATH"] += os.pathsep + str(TESTS)
        environment |= {"DISK_ROOT": str(self.root), "DISK_LACKS": self.lacks, **settings}
        return ForkedProcess(self._server, ["-m", module, *map(str, args)], environment, stdout, stderr)

    def run(self, module, *args, status=0, **settings):
        """Run `python -m module`, and check its exit status unless that is None."""
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            code = self.start(module, *args, stdout=stdout.fileno(), stderr=stderr.fileno(), **settings).wait()
            stdout.seek(0)
            stderr.seek(0)
            finished = Finished(code, stdout.read(), stderr.read())
        assert "Traceback" not in finished.stderr, f"{settings}\n{finished.stderr}"
        assert status in (None, code), finished.stderr
        return finished

    def fault_at_every_step(self, fault, module, *args, **settings):
        """Run once for each step, with the fault at that step, and yield how it ended.

        Each run starts from the files as they are now.
        """
        struck, saved = self._outside / "struck", self._outside / "saved"
        shutil.rmtree(saved, ignore_errors=True)
        shutil.copytree(self.root, saved, symlinks=True)
        for step in itertools.count(1):
            fault_settings = {"DISK_FAULT": fault, "DISK_STEP": str(step), "DISK_STRUCK": str(struck)}
            finished = self.run(module, *args, status=None, **fault_settings, **settings)
            if not struck.exists():
                assert step > 1 and finished.status == 0, finished.stderr
                return
            struck.unlink()
            print(f"{fault} at step {step}: exit {finished.status}: {finished.stderr[-300:]}")
            assert (finished.status == KILLED) == (fault == "kill")
            yield finished
            os.chdir(self._outside)
            shutil.rmtree(self.root)
            shutil.copytree(saved, self.root, symlinks=True)
            os.chdir(self.root)


def files_in(folder):
    """Return the contents of every file under a folder, hidden ones included, by relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
