"""These are the errors that kernelctl raises, each with the exit status that the command line gives it."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class KernelctlError(Exception):
    """This is the base of all kernelctl's errors. Raised itself, it means that the job ran and the answer is no."""

    exit_status = 1


class InputError(KernelctlError, ValueError):
    """A file, an option or an argument is wrong."""

    exit_status = 2


class MachineError(KernelctlError):
    """The machine lacks something, such as a GPU, a driver, the compiler or disk space."""

    exit_status = 3


class StorageError(MachineError, OSError):
    """A file cannot be written or read back. The message names the file and says what to do."""

    def __str__(self) -> str:
        where = f"{self.filename}: " if self.filename else ""
        return f"{where}{self.strerror}; {remedy_for(self)}, or write to another place"


_REMEDIES = {
    errno.ENOSPC: "free some space on that disk",
    errno.EDQUOT: "free some of your quota on that disk",
    errno.EFBIG: "raise the limit on file size (ulimit -f)",
    errno.EROFS: "mount that file system for writing",
    errno.EACCES: "change the permissions of the file or its folder",
    errno.EPERM: "change the permissions of the file or its folder",
    errno.EMFILE: "raise the limit on open files (ulimit -n)",
}


def remedy_for(error: OSError) -> str:
    """Return what a user can do about a file that could not be written."""
    return _REMEDIES.get(error.errno or 0, "check the path and its disk")


@contextmanager
def naming_file(name: object) -> Iterator[None]:
    """Turn an OSError into a StorageError that names this file. A closed pipe is no fault, so it passes through."""
    try:
        yield
    except (StorageError, BrokenPipeError):
        raise
    except OSError as error:
        raise StorageError(error.errno, error.strerror or str(error), str(name)) from None


@contextmanager
def reading_input() -> Iterator[None]:
    """Turn an OSError about a path that the user gave, such as a name that is too long, into an InputError."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{str(error.filename)[:200]}: {error.strerror}") from None


class DriverError(KernelctlError):
    """A CUDA driver call failed."""

    def __init__(self, call: str, code: str, doing: str = "") -> None:
        super().__init__(call, code, doing)
        self.call, self.code, self._doing = call, code, doing

    def __str__(self) -> str:
        return f"{self.call} failed with {self.code}" + (f" ({self._doing})" if self._doing else "")


def during(doing: str, error: DriverError) -> DriverError:
    """Return the same driver error, with a note of what was being done."""
    return DriverError(error.call, error.code, doing)


def unknown(what: str, name: object, valid: Iterable[object]) -> str:
    """Return the message for a name that is not among the valid ones, suggesting the nearest."""
    names = {str(option).casefold(): str(option) for option in valid}
    message = f"unknown {what} {name!r}"
    nearest = get_close_matches(str(name).casefold()[:100], names, n=1, cutoff=0.5)
    if nearest:
        return f"{message}; did you mean {names[nearest[0]]!r}?"
    return f"{message}; expected one of: {', '.join(names.values())}" if names else message
