"""This is `kernelctl export`, which writes the journal's results as CSV or T4."""

from pathlib import Path

import click

from kernelctl.cli import destination, options
from kernelctl.errors import InputError
from kernelctl.report.export import trials_csv, trials_t4
from kernelctl.report.journal_summary import read_trials
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.workload import parse_options

SUFFIXES = {".csv": "csv", ".json": "t4"}


@click.command("export")
@click.argument("kernel")
@options.problem
@options.gpu
@click.option(
    "--format",
    "form",
    type=click.Choice(list(SUFFIXES.values()), case_sensitive=False),
    help="[default: by the suffix of --out, or csv]",
)
@destination.out
@options.as_json
def command(
    kernel: str, values: tuple[str, ...], gpu_name: str | None, form: str | None, out: Path | None, as_json: bool
) -> None:
    """Write what the journal has measured for KERNEL as CSV or T4. -p and --gpu narrow it. Needs no GPU."""
    form = form or (destination.format_of(out, SUFFIXES) if out else "t4" if as_json else "csv")
    if as_json and form == "csv" and not out:
        raise InputError("with --json, CSV needs --out")
    manifest = load_manifest(kernel)
    trials = [trial for trial in read_trials(manifest.name) if not gpu_name or trial.gpu == gpu_name.lower()]
    for key, item in parse_options(values).fields(optional=manifest.problem, what="problem key").items():
        choices = manifest.problem[key].choices
        wanted = [each.choice(choices) if choices else each.integer() for each in item.elements()]
        trials = [trial for trial in trials if trial.problem.get(key) in wanted]
    if not trials:
        such = "such " if values or gpu_name else ""
        raise InputError(f"the journal has no {such}results for {manifest.name}; `kernelctl tune` on a GPU adds them")
    deliver = destination.deliver_json if as_json else destination.deliver
    deliver(trials_t4(manifest.name, trials) if form == "t4" else trials_csv(trials), out)
