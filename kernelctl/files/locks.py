"""These locks keep processes apart. They use flock, and a lock file where flock is missing or covers only one host."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kernelctl.errors import StorageError, naming_file
from kernelctl.files.writing import remove_drafts

LOCK_FILE = ".kernelctl.lock"  # exists only while its folder is locked
LEASE_SECONDS = 20.0  # how long the lock file of a process that died on another host keeps others out
UNSIGNED_SECONDS = 1.0  # how long a lock file may stay empty before its owner is taken for dead

_NETWORK_TYPES = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "glusterfs"}


def is_on_network(folder: Path) -> bool:
    """Return whether the folder is on a file system that other hosts may be using too."""
    device = folder.stat().st_dev
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    its_mounts = (mount for mount in mounts if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}")
    return any(mount.partition(" - ")[2].split()[0].removeprefix("fuse.") in _NETWORK_TYPES for mount in its_mounts)


@contextmanager
def locked(folder: Path, on_wait: Callable[[], None] = lambda: None, to_read: bool = False) -> Iterator[None]:
    """Lock a folder against all others, or with `to_read` against writers only. `on_wait` is called before waiting.

    The lock is on the folder itself, so it leaves no file and ends with the process. A writer creates the folder, and
    removes the drafts of killed writers. On a network file system it takes the lock file too, since a folder's flock
    may be seen on this host only.
    """
    with ExitStack() as held:
        with naming_file(folder):
            if not to_read:
                folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY | os.O_NONBLOCK)
        held.callback(os.close, descriptor)
        if has_flock := _flock(descriptor, fcntl.LOCK_SH if to_read else fcntl.LOCK_EX, on_wait):
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing is not enough if the process has forked
        if not to_read:
            if not has_flock or is_on_network(folder):
                held.enter_context(lock_file(folder / LOCK_FILE, on_wait))
            remove_drafts(folder)
        elif not has_flock:
            with suppress(StorageError):  # a reader may be unable to write to the folder
                held.enter_context(lock_file(folder / LOCK_FILE, on_wait))
        yield


@contextmanager
def locked_descriptor(descriptor: int, path: Path) -> Iterator[None]:
    """Lock the open file at `path` against all others."""
    if not _flock(descriptor, fcntl.LOCK_EX):
        target = path.resolve()
        with lock_file(target.with_name(f".{target.name}.lock")):
            yield
        return
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if another thread has just forked


def _flock(descriptor: int, kind: int, on_wait: Callable[[], None] = lambda: None) -> bool:
    """Wait for a lock. Return False if the file system has none, for which each gives a different error."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        on_wait()
        fcntl.flock(descriptor, kind)
    except OSError:
        return False
    return True


@contextmanager
def lock_file(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a lock that needs no flock: a file that names its owner, and is removed on release.

    A dead owner's file is taken over at once on the same host, and after LEASE_SECONDS from another.
    """
    import filelock  # slow to import, and most runs never need it

    lease = filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS, mode=0o644, poll_interval=0.01)

    def acquire(timeout: float) -> bool:
        with suppress(filelock.Timeout):
            lease.acquire(timeout=timeout)
        return lease.is_locked

    with naming_file(path):
        is_free = acquire(0)
    if not is_free:
        on_wait()
        with naming_file(path):
            while not acquire(UNSIGNED_SECONDS):
                _remove_if_unsigned(path)
    try:
        yield
    finally:
        with naming_file(path):
            lease.release()


def _remove_if_unsigned(path: Path) -> None:
    """Remove a lock file whose owner was killed before it wrote its name. filelock would wait on that for ever."""
    with suppress(FileNotFoundError):
        if not (found := path.stat()).st_size:
            time.sleep(UNSIGNED_SECONDS)
            if path.stat().st_ctime_ns == found.st_ctime_ns:
                path.unlink()
