import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pytest
from support import TESTS

from kernelctl.device.driver import api
from kernelctl.runtime.loading import built_in

BACKENDS = ["fake", pytest.param("gpu", marks=pytest.mark.gpu)]


@cache
def has_gpu():
    probe = "from kernelctl.device import driver; driver.start()"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def cubins(tmp_path_factory):
    """One cubin cache for all tests and all xdist workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cubins"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, cubins):
    """An empty working directory, an empty journal, and no settings of the user's."""
    for name in [name for name in os.environ if name.startswith("KERNELCTL_")]:
        monkeypatch.delenv(name)
    cache_folder = tmp_path / "cache"
    cache_folder.mkdir()
    (cache_folder / "cubins-1").symlink_to(cubins)
    monkeypatch.setenv("KERNELCTL_CACHE", str(cache_folder))
    monkeypatch.chdir(tmp_path)
    built_in.cache_clear()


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
        process = self.start(*args, **gpu)
        stdout, stderr = process.communicate()
        assert "Traceback" not in stderr, stderr
        assert process.returncode == status, stderr + stdout[-2000:]
        return Finished(process.returncode, stdout, stderr)


@pytest.fixture
def cli(tmp_path):
    return Cli(True, tmp_path)


@pytest.fixture(params=BACKENDS)
def any_cli(request, tmp_path):
    """The command line on the fake driver, and again on a real GPU."""
    return Cli(request.param == "fake", tmp_path)


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """The fake driver, in this process and in any worker that it starts."""
    monkeypatch.syspath_prepend(TESTS / "fake")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    from fake_driver import FakeDriver

    driver = FakeDriver(api())
    driver.install(monkeypatch.setattr)
    yield driver
    gc.collect()  # so that the test's arrays are freed by the driver that allocated them


@pytest.fixture(params=BACKENDS)
def any_driver(request):
    if request.param == "fake":
        request.getfixturevalue("fake").runs_graphs = True
