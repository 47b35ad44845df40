"""This is `kernelctl init`, which writes a starter kernel or drafts a manifest for a source."""

import shlex
from pathlib import Path

import click

from kernelctl.adopt.scaffold import WORKLOAD, write_draft, write_starter
from kernelctl.cli import options
from kernelctl.cli.output import note, print_json, say
from kernelctl.errors import InputError
from kernelctl.spec.target import find_target


@click.command("init")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--from", "source", type=click.Path(path_type=Path), metavar="FILE.cu", help="Draft from this source.")
@click.option("--entry", metavar="NAME", help="Which of its kernels, if it has several.")
@click.option("--target", default="sm90", show_default=True, metavar="SM", help="What the draft is compiled for.")
@options.as_json
def command(folder: Path, source: Path | None, entry: str | None, target: str, as_json: bool) -> None:
    """Write a kernel that works into FOLDER, or draft a manifest for a kernel of yours. Needs no GPU."""
    if entry and not source:
        raise InputError("--entry needs --from")
    gpu = find_target(target).card
    files, fault = write_draft(folder, source, entry, gpu) if source else (write_starter(folder), None)
    if as_json:
        print_json({"files": list(map(str, files)), "fault": fault})
        return
    say(f"Wrote {', '.join(file.name for file in files)} in {folder}.")
    if fault:
        note(f"warning: the draft does not build yet: {fault}", "yellow")
    elif source:
        say(f"It compiles for {gpu.target}, and its arguments have the sizes that the kernel takes.")
    workload = shlex.quote(str(folder / WORKLOAD))
    say("\nSettle each TODO, and then:" if source else "\nNext:")
    say(f"  kernelctl tune {workload}\n  kernelctl bench {workload}", "bold")
