"""This package is the command line. Each command is a thin module, which is imported only when it is needed."""

import importlib
import sys
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import Any

import click

from kernelctl.cli.output import note, print_json, writing_stdout
from kernelctl.errors import KernelctlError, MachineError, StorageError
from kernelctl.version import __version__

INTERRUPTED = 130

# Each command's module in this package.
_MODULES = {
    "bench": "bench",
    "build": "build",
    "candidates": "candidates",
    "doctor": "doctor",
    "export": "export",
    "import": "import_t1",
    "init": "init",
    "lookup": "lookup",
    "replay": "replay",
    "report": "report",
    "run": "run",
    "schema": "schema",
    "tune": "tune",
    "workload": "workload",
}


class _LazyCommands(MutableMapping[str, click.Command]):
    """This maps names to commands, and imports a command's module when the command is first looked up."""

    def __init__(self) -> None:
        self._commands: dict[str, click.Command | str] = dict(_MODULES)

    def __getitem__(self, name: str) -> click.Command:
        found = self._commands[name]
        return importlib.import_module(f"kernelctl.cli.{found}").command if isinstance(found, str) else found

    def __setitem__(self, name: str, command: click.Command) -> None:
        self._commands[name] = command

    def __delitem__(self, name: str) -> None:
        del self._commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._commands)

    def __len__(self) -> int:
        return len(self._commands)


class _MainGroup(click.Group):
    """This group turns each expected failure into a message, an exit status and, under --json, a JSON value."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}", "yellow")
                return super().invoke(ctx)
        except KernelctlError as error:
            message, status = str(error), error.exit_status
        except BrokenPipeError:
            raise
        except OSError as error:
            message, status = _describe(error), MachineError.exit_status
        except MemoryError:
            message, status = "out of memory; raise the limit, or use smaller inputs", MachineError.exit_status
        except KeyboardInterrupt:
            message, status = "interrupted; the same command carries on from here", INTERRUPTED
        note(f"error: {message}", "red")
        if ctx.meta.get("json_is_owed"):
            with suppress(StorageError):  # stdout may be on the disk that is full
                print_json({"error": message})
        sys.exit(status)


def _describe(error: OSError) -> str:
    """Return the message for an OSError that no command explained. One that names no file may come from stdout."""
    try:
        with writing_stdout():
            sys.stdout.flush()
    except StorageError as from_stdout:
        if not error.filename:
            return str(from_stdout)
    return str(StorageError(error.errno, error.strerror, error.filename)) if error.errno else str(error)


@click.group(
    cls=_MainGroup,
    commands=_LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="kernelctl")
def main() -> None:
    """Tune CUDA kernels on a GPU, commit the winners, and build them in CI without one.

    Exit status: 0 done; 1 the answer is no; 2 bad usage or input; 3 the machine lacks something.
    """
