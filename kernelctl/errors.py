"""Every failure that kernelctl reports, each with the exit status that the command line gives it."""

from collections.abc import Iterable
from difflib import get_close_matches


class KernelctlError(Exception):
    """The job ran and the answer is no. The base of all other errors."""

    exit_status = 1


class InputError(KernelctlError, ValueError):
    """A file, an option or an argument is wrong."""

    exit_status = 2


class MachineError(KernelctlError):
    """The machine lacks something: a GPU, a driver, the compiler."""

    exit_status = 3


class DriverError(KernelctlError):
    """A CUDA driver call failed."""

    def __init__(self, call: str, code: str, doing: str = "") -> None:
        super().__init__(call, code, doing)
        self.call, self.code, self._doing = call, code, doing

    def __str__(self) -> str:
        return f"{self.call} failed with {self.code}" + (f" ({self._doing})" if self._doing else "")


def during(doing: str, error: DriverError) -> DriverError:
    """The same failure, saying what was under way."""
    return DriverError(error.call, error.code, doing)


def unknown(what: str, name: object, valid: Iterable[object]) -> str:
    """The message for a name that is not among the valid ones, pointing to the nearest."""
    names = {str(option).casefold(): str(option) for option in valid}
    message = f"unknown {what} {name!r}"
    nearest = get_close_matches(str(name).casefold()[:100], names, n=1, cutoff=0.5)
    if nearest:
        return f"{message}; did you mean {names[nearest[0]]!r}?"
    return f"{message}; expected one of: {', '.join(names.values())}" if names else message
