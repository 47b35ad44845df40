import gc
import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from support import ROOT, TESTS
from support.cli import BACKENDS, FORK_SERVER, Cli
from support.fork_server import forking_subprocess, start_server
from support.torch_on_fake import cpu_tensors_as_gpu

from kernelctl import worker
from kernelctl.device.context import context_for
from kernelctl.device.driver import api
from kernelctl.runtime.loading import built_in


@cache
def has_gpu():
    probe = "from kernelctl.device import driver; driver.start()"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_configure():
    # Under nohup or in the background these are ignored, which children would inherit. They inherit no handler.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


def pytest_addoption(parser):
    parser.addoption("--spaces", type=Path, metavar="DIR", help="also test the search on these public search spaces")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("spaces"):
        items[:] = [item for item in items if not item.get_closest_marker("public_spaces")]


def pytest_collection_finish():
    gc.freeze()  # so that the collection after each test does not walk all that was imported


@pytest.fixture
def public_spaces(request):
    return request.config.invocation_params.dir / request.config.getoption("spaces")


@pytest.fixture(scope="session")
def cubins():
    """Return the cubin cache that all tests share. It is kept between runs, since its keys cover all inputs."""
    folder = Path(os.environ.get("TESTS_CUBIN_CACHE") or ROOT / ".cubin_cache")
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def fork_server():
    """Return the address of a server that starts kernelctl's processes without their imports."""
    with tempfile.TemporaryDirectory() as folder, start_server(f"{folder}/socket"):
        yield f"{folder}/socket"


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, cubins, fork_server, request):
    """Give a test an empty working directory, an empty journal, and no settings of the user's."""
    for name in [name for name in os.environ if name.startswith("KERNELCTL_")]:
        monkeypatch.delenv(name)
    cache_folder = tmp_path / "cache"
    cache_folder.mkdir()
    if not request.node.get_closest_marker("empty_cache"):
        (cache_folder / "cubins-1").symlink_to(cubins)
    monkeypatch.setenv(FORK_SERVER, fork_server)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(worker, "subprocess", forking_subprocess(fork_server))
    monkeypatch.setenv("KERNELCTL_CACHE", str(cache_folder))
    monkeypatch.chdir(tmp_path)
    built_in.cache_clear()


@pytest.fixture
def current_context():
    with context_for().entered():
        yield


@pytest.fixture
def cli(tmp_path):
    return Cli(True, tmp_path)


@pytest.fixture(params=BACKENDS)
def any_cli(request, tmp_path):
    """Return the command line on the fake driver, and again on a real GPU."""
    return Cli(request.param == "fake", tmp_path)


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """Install the fake driver, in this process and in any worker that it starts."""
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


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Return the torch device to put tensors on: a GPU, or the CPU with the fake driver."""
    pytest.importorskip("torch").compiler.reset()
    if request.param == "gpu":
        return "cuda"
    request.getfixturevalue("fake")
    cpu_tensors_as_gpu(monkeypatch)
    return "cpu"
