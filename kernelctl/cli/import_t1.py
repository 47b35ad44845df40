"""This is `kernelctl import`, which writes a kernel folder from a T1 file."""

import shlex
from pathlib import Path

import click

from kernelctl.adopt.scaffold import WORKLOAD
from kernelctl.adopt.t1.importer import import_t1
from kernelctl.cli import options
from kernelctl.cli.output import note, print_json, say
from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue
from kernelctl.spec.target import find_target
from kernelctl.wording import counted

_NO_REFERENCE = """
The file gives no reference, so nothing can be measured yet. Write one in reference.py, or set one in kernel.yaml:
  reference: {trust: {NAME: VALUE, ...}}   check every config against this one, as --trust does
  reference: unverified                    check no values, as --unverified does"""


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path), metavar="T1.json")
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The new folder.",
)
@click.option(
    "--trust",
    metavar="CONFIG",
    help="Check every config against this one: `default`, or NAME=VALUE,... where it differs from the default.",
)
@click.option("--unverified", is_flag=True, help="Tune without checking the outputs' values.")
@click.option("--target", default="sm90", show_default=True, metavar="SM", help="What the default is compiled for.")
@options.as_json
def command(file: Path, out: Path, trust: str | None, unverified: bool, target: str, as_json: bool) -> None:
    """Write a kernel folder from a T1 file, as Kernel Tuner and KTT read. Needs no GPU.

    The source stays where it is, unchanged. Where the file has no ReferenceArguments, --trust or --unverified says
    how configs are judged, and the table records which.
    """
    if trust is not None and unverified:
        raise InputError("give --trust or --unverified, not both")
    made = import_t1(file, out, find_target(target).card, None if trust is None else _config(trust), unverified)
    for line in made.notes:
        note(f"warning: {line}", "yellow")
    if as_json:
        about = {"kernel": made.kernel, "files": list(map(str, made.files)), "configs": made.configs}
        print_json({**about, "checked": made.checked, "budget": made.budget, "warnings": made.notes})
        return
    files = ", ".join(path.name for path in made.files)
    say(f"Wrote {files} in {out}: {counted(made.configs, 'config')} of {made.kernel}.")
    say("\nNext:" if made.checked else f"{_NO_REFERENCE}\n\nAnd then:")
    budget = f" --budget {made.budget}" if made.budget else ""
    say(f"  kernelctl tune {shlex.quote(str(out / WORKLOAD))}{budget}", "bold")


def _config(text: str) -> DocValue:
    """Return the values that --trust gives."""
    pairs = [] if text.strip().lower() == "default" else [part.partition("=") for part in text.split(",")]
    config = {name.strip(): value.strip() for name, equals, value in pairs if equals}
    if len(config) < len(pairs):
        raise InputError(f"--trust {text}: expected `default`, or NAME=VALUE,NAME=VALUE with each name once")
    return DocValue(config, "--trust")
