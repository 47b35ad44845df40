"""The command line: one thin module per command."""

import sys
import warnings
from typing import Any

import click

from kernelctl.cli import (
    bench,
    build,
    candidates,
    doctor,
    export,
    import_t1,
    init,
    lookup,
    replay,
    report,
    schema,
    tune,
    workload,
)
from kernelctl.cli.output import note, print_json
from kernelctl.errors import KernelctlError, MachineError
from kernelctl.version import __version__

INTERRUPTED = 130


class _Commands(click.Group):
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
            message, status = f"{error.filename}: {error.strerror}", MachineError.exit_status
        except KeyboardInterrupt:
            message, status = "interrupted; the same command carries on from here", INTERRUPTED
        note(f"error: {message}", "red")
        if ctx.meta.get("json_is_owed"):
            print_json({"error": message})
        sys.exit(status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="kernelctl")
def main() -> None:
    """Tune CUDA kernels on a GPU, commit the winners, and build them in CI without one.

    Exit status: 0 done; 1 the answer is no; 2 bad usage or input; 3 the machine lacks something.
    """


_MODULES = (candidates, tune, lookup, build, bench, report, export, import_t1, init, workload, schema, doctor, replay)
for module in _MODULES:
    main.add_command(module.command)
