"""This module makes the kernelctl runs of one machine take turns on a GPU, whichever users they belong to."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from kernelctl.errors import naming_file
from kernelctl.files import locked


def gpu_lock(uuid: str, on_wait: Callable[[], None]) -> AbstractContextManager[None]:
    """Return the lock of a GPU. Entering it calls `on_wait` first if another run holds it."""
    folder = Path(tempfile.gettempdir()) / f"kernelctl-gpu-{uuid}.lock"
    with naming_file(folder):
        if not folder.exists():
            _create_for_all_users(folder)
    return locked(folder, on_wait)


def _create_for_all_users(folder: Path) -> None:
    """Create a folder that is open to everyone from the moment it appears, whatever the umask.

    It is writable because, without flock, `locked` keeps a file in it that the next user may have to remove.
    """
    draft = Path(tempfile.mkdtemp(prefix="kernelctl-", dir=folder.parent))
    try:
        draft.chmod(0o777)
        (draft / "keep").touch()  # a rename would replace an empty folder, even one that is locked
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
        if not folder.exists():  # otherwise another run was first
            raise
