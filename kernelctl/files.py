"""This module says where kernelctl keeps files, and reads, writes and locks them safely."""

import errno
import fcntl
import hashlib
import os
import re
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kernelctl.errors import InputError, StorageError, naming_file

KERNELS = (Path(__file__).parent / "kernels").resolve()
PROFILES = (Path(__file__).parent / "profiles").resolve()

LOCK_FILE = ".kernelctl.lock"  # exists only while a folder is locked, and only where flock is not implemented
LEASE_SECONDS = 20.0  # how long the lock file of a process that died on another host keeps others out
NO_FLOCK = frozenset({errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, 524})  # 524 is the kernel's ENOTSUPP

_DRAFT = re.compile(r"\.kernelctl-[0-9a-f]{32}\.tmp")
_OLD_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{32}\.tmp")  # as version 0.1 named them
_modified_by_us: dict[Path, int] = {}  # each folder's modification time just after this process last wrote to it


def cache_folder() -> Path:
    """Return the folder that holds the journal and the compiled cubins."""
    if named := os.environ.get("KERNELCTL_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kernelctl"


def folders_in(variable: str) -> list[Path]:
    """Return the folders that an environment variable lists, separated as in PATH."""
    return [Path(part).expanduser() for part in os.environ.get(variable, "").split(os.pathsep) if part]


def digest(data: bytes | str) -> str:
    """Return the SHA-256 of the data, in hexadecimal."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def read_input(path: Path, max_bytes: int) -> bytes:
    """Return the contents of a user's file, or raise InputError if it is unreadable or over the limit."""
    try:
        with path.open("rb") as file:
            return read_limited(file, max_bytes, path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_limited(stream: BinaryIO, max_bytes: int, name: object) -> bytes:
    """Return the rest of a stream. It is read in pieces, since one large read would allocate the whole limit."""
    pieces, size = [], 0
    while piece := stream.read(1 << 20):
        if (size := size + len(piece)) > max_bytes:
            raise InputError(f"{name}: larger than the limit of {max_bytes >> 20} MiB")
        pieces.append(piece)
    return b"".join(pieces)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file so that readers see the old contents or the new, whenever the writer dies.

    The data goes to a hidden draft beside the file, which is then renamed. A symbolic link is followed, and the file
    keeps its mode. A pipe, a device or /dev/stdout cannot be replaced, so it is written to. A failure raises
    StorageError, which is also an OSError.
    """
    with naming_file(path):
        if stream := _open_stream(path):
            with stream:
                stream.write(data)
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        # Listing the folder for each of a bundle's cubins would take quadratic time.
        if _modified_by_us.get(target.parent) != target.parent.stat().st_mtime_ns:
            remove_drafts(target.parent)
        while not _try_to_replace(target, data):
            pass
        _sync_folder(target.parent)
        _modified_by_us[target.parent] = target.parent.stat().st_mtime_ns


def _open_stream(path: Path) -> BinaryIO | None:
    """Open a path that names a pipe, a device or one of this process's descriptors. Return None for any other."""
    try:
        is_regular = stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return None
    link = path
    while link.is_symlink():
        if link.parent.resolve() == Path("/proc/self/fd").resolve():
            return os.fdopen(os.dup(int(link.name)), "wb")
        link = link.parent / link.readlink()
    return None if is_regular else path.open("wb")


def _try_to_replace(target: Path, data: bytes) -> bool:
    """Write a draft and rename it to the target. Return False if another writer removed the draft as abandoned."""
    draft = target.with_name(f".kernelctl-{uuid.uuid4().hex}.tmp")
    file = draft.open("xb")
    try:
        with file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # tells `remove_drafts` that the writer is alive
            with suppress(OSError):  # the file may be new, or the file system may have no modes
                old = target.stat()
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                os.fchown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE) and not draft.exists():
            return False
        raise
    finally:
        draft.unlink(missing_ok=True)
    return True


def remove_drafts(folder: Path) -> None:
    """Remove the drafts that killed writers left in a folder.

    Without flock, a live writer's draft is removed too, and that writer starts again.
    """
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            old = _OLD_DRAFT.fullmatch(entry.name)
            if _DRAFT.fullmatch(entry.name) or (old and (folder / old[1]).exists()):
                with suppress(OSError):
                    if not _is_being_written(Path(entry)):
                        Path(entry).unlink()


def _is_being_written(draft: Path) -> bool:
    try:
        with draft.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _sync_folder(folder: Path) -> None:
    """Make a rename last through a power cut, unless the folder cannot be opened or its file system cannot sync it."""
    try:
        with _opened(folder) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path, on_wait: Callable[[], None] = lambda: None, to_read: bool = False) -> Iterator[None]:
    """Lock a folder against other writers, or with `to_read` against writers only. `on_wait` is called before waiting.

    The lock is on the folder itself, so it leaves no file and ends with the process. Where flock is not implemented,
    a lock file is used instead. A writer creates the folder, and removes the drafts of killed writers.
    """
    with ExitStack() as held:
        with naming_file(folder):
            if not to_read:
                folder.mkdir(parents=True, exist_ok=True)
            descriptor = held.enter_context(_opened(folder))
            has_flock = True
            try:
                is_free = _flock(descriptor, to_read, blocking=False)
            except OSError as error:
                if error.errno not in NO_FLOCK:
                    raise
                has_flock = False
        if has_flock:
            if not is_free:
                on_wait()
                _flock(descriptor, to_read, blocking=True)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing is not enough if the process has forked
        elif not to_read:
            held.enter_context(lock_file(folder / LOCK_FILE, on_wait))
        else:
            with suppress(StorageError):  # a reader may be unable to write to the folder
                held.enter_context(lock_file(folder / LOCK_FILE, on_wait))
        if not to_read:
            remove_drafts(folder)
        yield


def _flock(descriptor: int, shared: bool, blocking: bool) -> bool:
    """Lock an open folder, and return whether that succeeded."""
    if not shared:
        import filelock  # slow to import, and an application that only reads a bundle never needs it

        return filelock.lock_descriptor(descriptor, blocking=blocking, poll_interval=0.01)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | (0 if blocking else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


@contextmanager
def lock_file(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a lock that needs no flock: a file that names its owner, and is removed on release.

    A dead owner's file is taken over at once on the same host, and after LEASE_SECONDS from another.
    """
    import filelock

    lease = filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS, mode=0o644, poll_interval=0.01)

    def acquire(timeout: float) -> bool:
        with naming_file(path), suppress(filelock.Timeout):
            lease.acquire(timeout=timeout)
        return lease.is_locked

    if not acquire(0):
        on_wait()
        while not acquire(1):
            # filelock waits for ever on an empty file, which a process leaves if it is killed before it signs it.
            with suppress(FileNotFoundError):
                if not (found := path.stat()).st_size:
                    time.sleep(1)
                    if path.stat().st_ctime_ns == found.st_ctime_ns:
                        path.unlink()
    try:
        yield
    finally:
        lease.release()
