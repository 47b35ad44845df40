"""Options that several commands share, and what they resolve to."""

from collections.abc import Sequence
from pathlib import Path

import click

from kernelctl.device.context import context_for
from kernelctl.errors import InputError, MachineError
from kernelctl.files import folders_in
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.tables.folders import SHIPPED, find_gpu, table_folders
from kernelctl.spec.target import GpuModel, find_target
from kernelctl.spec.workload import Task, expand, parse_options

PROJECT_TABLES = Path("profiles/tables")


def _note_json(ctx: click.Context, _: click.Parameter, value: bool) -> bool:
    ctx.meta["json_is_owed"] = value  # so that an error is JSON too
    return value


as_json = click.option("--json", "as_json", is_flag=True, callback=_note_json, help="Print one JSON value on stdout.")
problem = click.option("-p", "--problem", "values", multiple=True, metavar="NAME=VALUE[,...]", help="A problem value.")
target = click.option(
    "--target", metavar="SM", help="sm80, sm89, sm90, sm100, sm120, gfx90a or gfx942; no GPU is needed then."
)
gpu = click.option("--gpu", "gpu_name", metavar="NAME", help="A GPU model, named as its folder of tables is.")
sms = click.option("--sms", type=click.IntRange(min=1), help="Use at most this many SMs.")
jobs = click.option("-j", "--jobs", type=click.IntRange(1, 1024), help="Compiler processes.  [default: all cores]")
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


def tables_to_write(named: Path | None) -> Path:
    return named or next(iter(folders_in("KERNELCTL_TABLES")), PROJECT_TABLES)


def tables_to_read(named: Sequence[Path]) -> list[Path]:
    """By default, these include the folder that `tune` writes by default."""
    folders = table_folders(named)
    if not named and PROJECT_TABLES.is_dir() and PROJECT_TABLES.resolve() != SHIPPED:
        folders.insert(-1, PROJECT_TABLES)
    return folders


def one_task(manifest: Manifest, values: Sequence[str]) -> Task:
    tasks = expand(manifest, parse_options(values))
    if len(tasks) > 1:
        raise InputError(f"-p: this command takes one problem, and the lists make {len(tasks)}")
    if span := tasks[0].span:
        raise InputError(f"-p: this command takes one problem, and {span.axis}={span} is a range")
    return tasks[0]


def named_gpu(target_name: str | None, gpu_name: str | None, folders: Sequence[Path]) -> GpuModel | None:
    """The GPU that --gpu names, or the card that stands for --target."""
    wanted = find_target(target_name) if target_name else None
    if gpu_name:
        return find_gpu(gpu_name, wanted, folders)
    return wanted.card if wanted else None


def named_or_local_gpu(target_name: str | None, gpu_name: str | None, folders: Sequence[Path]) -> GpuModel:
    try:
        return named_gpu(target_name, gpu_name, folders) or context_for().card.gpu
    except MachineError:
        assumed = find_target("sm90").card
        click.echo(
            f"No GPU here: assuming {assumed.name} ({assumed.target}); --target or --gpu names another.", err=True
        )
        return assumed
