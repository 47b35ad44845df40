import pytest


@pytest.fixture
def calls(device, monkeypatch):
    """Return a list that gets each call of a kernel. On the fake driver, the CPU passes for a GPU."""
    from support.kernels_in_torch import on_the_cpu, watch_calls

    if device == "cpu":
        on_the_cpu(monkeypatch)
    return watch_calls(monkeypatch, computes=device == "cpu")
