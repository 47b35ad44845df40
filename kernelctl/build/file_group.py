"""This module replaces several files of one folder in a single step, wherever the process dies.

No system call renames two files at once. So, for a moment, each file becomes a symbolic link through one more link:

    kernelctl.h -> .kernelctl-staging/current/kernelctl.h        current -> old, and then -> new

Renaming `current` switches them all. The links are then replaced by the files that they lead to.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from kernelctl.errors import naming_file
from kernelctl.files import sync_folder, write_atomically

STAGING = ".kernelctl-staging"
_NO_LINKS = frozenset({errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV})


def replace_together(folder: Path, files: Mapping[str, bytes | None]) -> None:
    """Give the files new contents, or remove those with None, so that a reader finds all the old or all the new.

    Call it with the folder locked. Where links cannot be made, only the first file is replaced in one step: the
    others are missing meanwhile, so that they never disagree with it.
    """
    finish_interrupted(folder, files)
    staging = folder.resolve() / STAGING
    targets = {name: _target(folder / name) for name in files}
    try:
        with naming_file(folder):
            (staging / "old").mkdir(parents=True)
            (staging / "new").mkdir()
        for name, data in files.items():
            with naming_file(folder / name):
                if data is not None:
                    _write_new(staging / "new" / name, data, like=targets[name])
        with naming_file(folder):
            if _link_to_old(staging, targets):
                _point(staging / "current", "new", staging)
            else:
                _replace_in_turn(targets, files)
    except BaseException:
        with suppress(OSError):
            finish_interrupted(folder, files)
        raise
    finish_interrupted(folder, files)


def finish_interrupted(folder: Path, names: Iterable[str]) -> None:
    """Replace the links that `replace_together` made by the files that they lead to, and remove its staging folder."""
    staging = folder / STAGING
    with naming_file(folder):
        if not staging.exists():
            return
        for name in names:
            target, current = _target(folder / name), staging / "current" / name
            if target.is_symlink():
                if current.exists():
                    current.replace(target)
                else:
                    target.unlink()
                sync_folder(target.parent)
        shutil.rmtree(staging)


def _target(path: Path) -> Path:
    """Return the path to replace: the user's own links are followed, and one into the staging folder is not."""
    with naming_file(path), suppress(FileNotFoundError):
        path.stat()  # which refuses a loop of links
    while path.is_symlink() and STAGING not in path.readlink().parts:
        path = path.parent / path.readlink()
    return path.parent.resolve() / path.name


def _write_new(path: Path, data: bytes, like: Path) -> None:
    with path.open("xb") as file:
        with suppress(OSError):  # the file may be new, or the file system may have no modes
            shutil.copymode(like, path)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(path.parent)


def _link_to_old(staging: Path, targets: Mapping[str, Path]) -> bool:
    """Turn each file into a link to its present contents. Return False if the file system cannot."""
    try:
        for name, target in targets.items():
            if target.exists():
                (staging / "old" / name).hardlink_to(target)
        sync_folder(staging / "old")
        _point(staging / "current", "old", staging)
        for name, target in targets.items():
            _point(target, os.path.relpath(staging / "current" / name, target.parent), staging)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        finish_interrupted(staging.parent, targets)
        return False
    return True


def _point(link: Path, destination: str, staging: Path) -> None:
    (staging / "link").symlink_to(destination)
    (staging / "link").replace(link)
    sync_folder(link.parent)


def _replace_in_turn(targets: Mapping[str, Path], files: Mapping[str, bytes | None]) -> None:
    for target in list(targets.values())[1:]:
        target.unlink(missing_ok=True)
    for name, data in files.items():
        if data is not None:
            write_atomically(targets[name], data)
