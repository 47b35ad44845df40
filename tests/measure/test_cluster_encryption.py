"""These tests cover which schedulers `--cluster` refuses. Dask's connections are mocks, so no socket is opened."""

import pytest
from click.testing import CliRunner
from support import sizes, small_transpose

from kernelctl.cli import main
from kernelctl.errors import InputError, MachineError
from kernelctl.measure.cluster import connection


@pytest.fixture(autouse=True)
def attempts(monkeypatch):
    """Return the list of the addresses that would have been connected to."""
    addresses = []

    def connect(address, *_, **__):
        addresses.append(address)
        raise OSError("a mock")

    monkeypatch.setattr(connection, "connect", connect)
    monkeypatch.setattr(connection, "Client", connect)
    return addresses


@pytest.mark.parametrize(
    "host", ["tcp://192.0.2.1", "192.0.2.1", "tcp://[2001:db8::1]", "localhost.invalid", "127.0.0.1.invalid", "0.0.0.0"]
)
def test_plain_tcp_to_another_machine_is_refused_before_connecting_unless_it_is_allowed(attempts, host):
    with pytest.raises(InputError, match="--allow-unencrypted"):
        connection.connect_to_scheduler(f"{host}:8786")
    assert not attempts
    with pytest.raises(MachineError, match="a mock"):
        connection.connect_to_scheduler(f"{host}:8786", allow_unencrypted=True)
    assert attempts == [f"{host}:8786"]


@pytest.mark.parametrize("host", ["tcp://127.0.0.1", "127.3.2.1", "tcp://[::1]", "LocalHost"])
def test_loopback_needs_no_encryption(host):
    with pytest.raises(MachineError, match="a mock"):
        connection.connect_to_scheduler(f"{host}:8786")


def test_tls_needs_no_option(monkeypatch):
    settings = {"ssl_context": object(), "require_encryption": True}
    monkeypatch.setattr(connection.Security, "get_connection_args", lambda *_: settings)
    with pytest.raises(MachineError, match="a mock"):
        connection.connect_to_scheduler("tls://192.0.2.1:8786")


def test_tune_has_the_option(attempts):
    command = ["tune", str(small_transpose()), *sizes(m=8, n=8), "--cluster", "tcp://192.0.2.1:8786"]
    assert (CliRunner().invoke(main, command).exit_code, attempts) == (2, [])
    assert (CliRunner().invoke(main, [*command, "--allow-unencrypted"]).exit_code, len(attempts)) == (3, 1)
