"""Where kernelctl keeps things, and how it writes them so that a kill or a second writer does no harm."""

import fcntl
import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelctl.errors import InputError

KERNELS = (Path(__file__).parent / "kernels").resolve()
PROFILES = (Path(__file__).parent / "profiles").resolve()


def cache_folder() -> Path:
    if named := os.environ.get("KERNELCTL_CACHE"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "kernelctl"


def folders_in(variable: str) -> list[Path]:
    """The folders that an environment variable lists, as PATH does."""
    return [Path(part).expanduser() for part in os.environ.get(variable, "").split(os.pathsep) if part]


def digest(data: bytes | str) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def read_input(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes >> 20} MiB")
    return data


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, whenever the writer dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, on_wait: Callable[[], None] = lambda: None, to_read: bool = False) -> Iterator[None]:
    """Hold a folder alone, or beside other readers. The lock goes with the process, so a kill leaves none behind."""
    kind = fcntl.LOCK_SH if to_read else fcntl.LOCK_EX
    if not to_read:
        folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)
