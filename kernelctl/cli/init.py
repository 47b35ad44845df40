"""This is `kernelctl init`, which writes a starter kernel or drafts a manifest for a source."""

import shlex
from pathlib import Path

import click

from kernelctl.adopt.scaffold import WORKLOAD, write_starter
from kernelctl.cli import options
from kernelctl.cli.output import note, print_json, say
from kernelctl.errors import InputError
from kernelctl.spec.target import GpuModel, find_target


@click.command("init")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--from", "source", type=click.Path(path_type=Path), metavar="FILE", help="Draft from this source.")
@click.option("--entry", metavar="NAME", help="Which of its kernels, if it has several.")
@click.option(
    "-I",
    "--include",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="A folder of headers that the source needs.",
)
@click.option("--target", default="sm90", show_default=True, metavar="SM", help="What the draft is compiled for.")
@options.as_json
def command(
    folder: Path, source: Path | None, entry: str | None, include: tuple[Path, ...], target: str, as_json: bool
) -> None:
    """Write a kernel that works into FOLDER, or draft a manifest for a kernel of yours. Needs no GPU."""
    gpu = find_target(target).card
    if source:
        _draft(folder, source, entry, include, gpu, as_json)
    elif entry or include:
        raise InputError(f"{'--entry' if entry else '--include'} needs --from")
    elif as_json:
        print_json({"files": list(map(str, write_starter(folder))), "fault": None})
    else:
        _say_written(write_starter(folder), folder)
        _say_next("Next:", folder)


def _draft(
    folder: Path, source: Path, entry: str | None, include: tuple[Path, ...], gpu: GpuModel, as_json: bool
) -> None:
    from kernelctl.adopt.draft.writer import write_draft  # only this command loads libclang

    made = write_draft(folder, source, entry, include, gpu)
    if as_json:
        about = {"fault": made.fault, "why_nvcc": made.why_nvcc, "guessed": made.guessed}
        print_json({"files": list(map(str, made.files)), **about})
        return
    _say_written(made.files, folder)
    if made.source != source:
        say(f"Its source is {made.source}, which includes {source.name} and shows how the kernel is used.")
    if made.why_nvcc:
        say(f"It uses nvcc, since NVRTC cannot build the source: {made.why_nvcc}")
    if made.guessed:
        note(f"warning: the source does not define {', '.join(made.guessed)}; each is now a tunable", "yellow")
    if made.fault:
        note(f"warning: the draft does not build yet: {made.fault}", "yellow")
    else:
        say(f"It compiles for {gpu.target}, and its arguments have the sizes that the kernel takes.")
    _say_next("Settle each TODO, and then:", folder)


def _say_written(files: list[Path], folder: Path) -> None:
    say(f"Wrote {', '.join(file.name for file in files)} in {folder}.")


def _say_next(heading: str, folder: Path) -> None:
    workload = shlex.quote(str(folder / WORKLOAD))
    say(f"\n{heading}")
    say(f"  kernelctl tune {workload}\n  kernelctl bench {workload}", "bold")
