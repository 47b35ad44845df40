import pytest
from support.faulty_disk import FaultyDisk, preloaded_server


@pytest.fixture(scope="session")
def faulty_server():
    with preloaded_server() as address:
        yield address


@pytest.fixture
def disk(faulty_server, isolated, tmp_path, monkeypatch):
    return FaultyDisk(faulty_server, tmp_path, monkeypatch)
