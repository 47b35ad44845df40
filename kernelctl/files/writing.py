"""This module replaces files whole or not at all: it writes a hidden draft beside the file, and renames that."""

import errno
import fcntl
import os
import re
import stat
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from kernelctl.errors import naming_file

_DRAFT = re.compile(r"\.kernelctl-[0-9a-f]{32}\.tmp")
_modified_by_us: dict[Path, int] = {}  # each folder's modification time just after this process last wrote to it


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file so that readers see the old contents or the new, whenever the writer dies.

    A symbolic link is followed, and the file keeps its mode. A pipe, a device or /dev/stdout cannot be replaced, so it
    is written to. A failure raises StorageError, which is also an OSError.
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
        sync_folder(target.parent)
        _modified_by_us[target.parent] = target.parent.stat().st_mtime_ns


def remove_drafts(folder: Path) -> None:
    """Remove the drafts that killed writers left in a folder.

    Without flock, a live writer's draft is removed too, and that writer starts again.
    """
    with suppress(OSError), os.scandir(folder) as entries:
        for draft in [Path(entry) for entry in entries if _DRAFT.fullmatch(entry.name)]:
            with suppress(OSError):
                if not _is_being_written(draft):
                    draft.unlink()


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


def _is_being_written(draft: Path) -> bool:
    try:
        with draft.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def sync_folder(folder: Path) -> None:
    """Make a rename last through a power cut, unless the folder cannot be opened or its file system cannot sync it."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
