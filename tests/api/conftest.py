import pytest
from support.cli import BACKENDS
from support.torch_on_fake import cpu_tensors_as_gpu


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Return the torch device to put tensors on: a GPU, or the CPU with the fake driver."""
    pytest.importorskip("torch").compiler.reset()
    if request.param == "gpu":
        return "cuda"
    request.getfixturevalue("fake")
    cpu_tensors_as_gpu(monkeypatch)
    return "cpu"


@pytest.fixture
def deadline(request):
    """Return the seconds after which a config counts as hung. Other tests may be sharing a real GPU."""
    return 10 if request.node.get_closest_marker("gpu") else 2
