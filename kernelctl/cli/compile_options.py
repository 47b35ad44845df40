"""These are the options of the commands that compile."""

import click

from kernelctl.cli.numbers import Seconds
from kernelctl.compiler.limits import DEADLINE_VARIABLE, DEFAULT_DEADLINE

compile_deadline = click.option(
    "--compile-deadline",
    type=Seconds(),
    metavar="SECONDS",
    help=f"Give up on a config that compiles for longer.  [default: ${DEADLINE_VARIABLE}, or {DEFAULT_DEADLINE:g}]",
)
