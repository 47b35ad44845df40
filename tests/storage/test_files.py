"""Replacing files whole, and locking folders."""

import errno
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from kernelctl.cli import main
from kernelctl.errors import StorageError
from kernelctl.files import LOCK_FILE, cache_folder, is_on_network, locked, locks, write_atomically

DRAFT = f".kernelctl-{'0' * 32}.tmp"


@pytest.fixture(params=["flock", errno.ENOSYS, errno.ENOLCK, "network"])
def any_locks(request, monkeypatch):
    def flock(descriptor, operation):
        if request.param != "network":  # there it succeeds, but other hosts do not see it
            raise OSError(request.param, os.strerror(request.param))

    if request.param != "flock":
        monkeypatch.setattr(fcntl, "flock", flock)
        monkeypatch.setattr(locks, "is_on_network", lambda _: request.param == "network")


def test_a_file_is_written_through_a_link_and_keeps_its_mode():
    Path("link").symlink_to("folder/real")
    write_atomically(Path("link"), b"first")
    Path("folder/real").chmod(0o640)
    write_atomically(Path("link"), b"second")
    assert Path("link").is_symlink() and os.listdir("folder") == ["real"]  # noqa: PTH208
    assert (Path("folder/real").read_bytes(), Path("folder/real").stat().st_mode & 0o777) == (b"second", 0o640)


def test_a_pipe_and_an_open_descriptor_are_written_to_and_not_replaced():
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as threads:
        received = threads.submit(Path("pipe").read_bytes)
        write_atomically(Path("pipe"), b"data")
        assert received.result() == b"data"
    with Path("log").open("ab", buffering=0) as log:
        log.write(b"earlier, ")
        write_atomically(Path(f"/dev/fd/{log.fileno()}"), b"later")
    assert Path("log").read_bytes() == b"earlier, later"


@pytest.mark.parametrize("name", ["file/inside", "loop", "cache", "x" * 300])
def test_a_path_that_cannot_be_written_is_named(name):
    Path("file").touch()
    Path("loop").symlink_to("loop")
    with pytest.raises(StorageError, match=f"^{name}: .*; check the path"):
        write_atomically(Path(name), b"")


def test_a_dead_writers_draft_is_removed_and_a_live_ones_is_not():
    Path("notes.tmp").touch()
    with Path(DRAFT).open("wb") as draft:
        fcntl.flock(draft, fcntl.LOCK_EX)
        with locked(Path()):
            assert Path(DRAFT).exists()
    write_atomically(Path("file"), b"")
    assert [path.name for path in Path().glob("*.tmp")] == ["notes.tmp"]


def test_a_writer_whose_draft_is_removed_starts_again(monkeypatch):
    removed = []

    def remove_once(_):
        if not removed:
            removed.extend(draft.unlink() for draft in Path().glob(".kernelctl-*"))

    monkeypatch.setattr(os, "fsync", remove_once)
    write_atomically(Path("file"), b"data")
    assert removed and Path("file").read_bytes() == b"data"


def test_a_second_writer_waits_and_no_lock_file_stays(any_locks):
    is_waiting, order = threading.Event(), []

    def second():
        with locked(Path("folder"), is_waiting.set):
            order.append("second")

    with ThreadPoolExecutor(1) as threads:
        with locked(Path("folder")):
            done = threads.submit(second)
            assert is_waiting.wait(30)
            order.append("first")
        done.result()
    assert (order, list(Path("folder").iterdir())) == (["first", "second"], [])


def test_readers_share_a_folder():
    with locked(Path(), to_read=True), locked(Path(), lambda: pytest.fail("waited"), to_read=True):
        assert not Path(LOCK_FILE).exists()


def test_a_lock_file_that_its_owner_never_signed_is_removed(monkeypatch):
    monkeypatch.setattr(locks, "UNSIGNED_SECONDS", 0.01)
    Path(LOCK_FILE).touch()
    with locks.lock_file(Path(LOCK_FILE)):
        assert str(os.getpid()) in Path(LOCK_FILE).read_text()


@pytest.mark.parametrize(("kind", "expected"), [("nfs4", True), ("fuse.glusterfs", True), ("ext4", False)])
def test_a_network_file_system_is_told_by_its_mount(monkeypatch, kind, expected):
    device = Path().stat().st_dev
    mounts = "30 1 9999:1 / /other rw - nfs server:/other rw\n"
    mounts += f"31 1 {os.major(device)}:{os.minor(device)} / /my\\040home rw shared:1 - {kind} source rw\n"
    monkeypatch.setattr(Path, "read_text", lambda *_, **__: mounts)
    assert is_on_network(Path()) == expected


def test_an_unknown_users_home_is_an_ordinary_name(monkeypatch):
    monkeypatch.setenv("KERNELCTL_CACHE", "~no-such-user/cache")
    assert cache_folder() == Path("~no-such-user/cache")


def test_an_output_file_that_is_read_only_is_not_replaced(monkeypatch):
    Path("schema.json").write_text("mine")
    # Root may write to any file, so a mode would not do.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK or Path(path).is_dir())
    finished = CliRunner().invoke(main, ["schema", "manifest", "-o", "schema.json"])
    assert (finished.exit_code, Path("schema.json").read_text()) == (3, "mine")
    assert "schema.json: the file is read-only; change the permissions" in finished.output
