"""This module defines the options that several commands share."""

from collections.abc import Sequence
from pathlib import Path

import click

from kernelctl.cli.numbers import Count
from kernelctl.errors import InputError
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.target import all_targets
from kernelctl.spec.workload import Task, expand, parse_options


def _note_json(ctx: click.Context, _: click.Parameter, value: bool) -> bool:
    ctx.meta["json_is_owed"] = value  # so that an error is JSON too
    return value


as_json = click.option("--json", "as_json", is_flag=True, callback=_note_json, help="Print one JSON value on stdout.")
problem = click.option("-p", "--problem", "values", multiple=True, metavar="NAME=VALUE[,...]", help="A problem value.")
target = click.option("--target", metavar="SM", help=f"One of {', '.join(all_targets())}; no GPU is needed then.")
gpu = click.option("--gpu", "gpu_name", metavar="NAME", help="A GPU model, named as its folder of tables is.")
sms = click.option("--sms", type=Count(), help="Use at most this many SMs.")
jobs = click.option(
    "-j", "--jobs", type=Count(1, 1024), help="Compiler processes.  [default: as many as the cores and memory allow]"
)
fast = click.option("--fast", is_flag=True, help="Only the manifest's fast subset of configs.")
variants = click.option(
    "--variant", "variants", multiple=True, metavar="NAME", help="Only this variant; may be repeated."
)
debug = click.option("--debug", is_flag=True, help="Compile with device asserts and debug printing.")
tables = click.option(
    "--tables",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Read only these tables; may be repeated.  [default: $KERNELCTL_TABLES, profiles/tables, the shipped ones]",
)


def one_task(manifest: Manifest, values: Sequence[str]) -> Task:
    """Return the one problem that the -p options give, for a command that takes no list and no range."""
    tasks = expand(manifest, parse_options(values))
    if len(tasks) > 1:
        raise InputError(f"-p: this command takes one problem, and the lists make {len(tasks)}")
    if size_range := next(iter(tasks[0].region), tasks[0].size_range):
        raise InputError(f"-p: this command takes one problem, and {size_range.axis}={size_range} is a range")
    return tasks[0]
