"""This is `kernelctl tune`, which gathers its options, calls the tuner and prints the results."""

from pathlib import Path
from typing import Any

import click

from kernelctl.api.failures import describe_failures, describe_findings, raise_unless_tuned, runs_to_json
from kernelctl.api.progress_bar import ProgressBar
from kernelctl.api.tune import tune
from kernelctl.cli import compile_options, options
from kernelctl.cli.numbers import Count, Number
from kernelctl.cli.output import console, note, print_json
from kernelctl.cli.tune_display import summarise
from kernelctl.measure.local_runner import DEADLINE
from kernelctl.tuner.options import TuneOptions


@click.command("tune")
@click.argument("subjects", nargs=-1, metavar="[KERNEL or WORKLOAD]...")
@options.problem
@click.option(
    "--tables",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the winners go.  [default: $KERNELCTL_TABLES, or profiles/tables]",
)
@click.option(
    "--timing",
    type=click.Choice(["gpu", "model", "auto"], case_sensitive=False),
    default="gpu",
    show_default=True,
    help="Measure on the GPU, estimate without one, or measure if there is one.",
)
@options.target
@options.gpu
@options.fast
@options.variants
@click.option(
    "--budget",
    metavar="N or TIME",
    help="Search, trying at most N configs for each problem, or for a total time such as 90s, 5m or 1h.",
)
@click.option(
    "--max-kernels",
    type=Count(),
    metavar="N",
    help="Use at most N configs for each kernel: those that lose least over its problems.",
)
@click.option(
    "--batch-invariant",
    is_flag=True,
    help="Keep to one order of summation, so that a row's bits do not depend on the batch.",
)
@click.option("--fresh", is_flag=True, help="Measure again what the journal already has.")
@click.option("--stale", is_flag=True, help="Tune only the stale entries, and verify all the others at ragged sizes.")
@click.option("--thorough", is_flag=True, help="Time every config in full, instead of dropping losers early.")
@click.option(
    "--deadline",
    type=Number(0, 86400, min_open=True),
    default=DEADLINE,
    show_default=True,
    help="Seconds that one config may take to run.",
)
@compile_options.compile_deadline
@click.option("--devices", metavar="all or LIST", help="Measure on several local GPUs of one model.  [default: 0]")
@click.option(
    "--cluster", metavar="ADDRESS", help="Measure on the GPUs of a Dask cluster, such as tls://10.0.0.1:8786."
)
@click.option("--allow-unencrypted", is_flag=True, help="Let --cluster use plain TCP to reach another machine.")
@options.sms
@options.jobs
@click.option("--debug", is_flag=True, help="Turn on device asserts and printing, dump mismatches, write no table.")
@options.as_json
def command(
    subjects: tuple[str, ...], values: tuple[str, ...], gpu_name: str | None, as_json: bool, **given: Any
) -> None:
    """Find the best config for each problem, and merge it into the tables.

    A kernel is a built-in name or a folder, and takes its problems from -p. A workload is a built-in name or a YAML
    file. A size may be a range, as in -p m=1..16384; for several ranges, a selector is fitted. Each config is checked
    against the kernel's reference before it is timed.
    """
    settings = TuneOptions(gpu=gpu_name, **given)
    with ProgressBar(console(stderr=True), note) as bar:
        runs = tune(subjects, values, settings, bar)
    if as_json:
        print_json(runs_to_json(runs))
    else:
        for run in runs:
            summarise(run)
    for line in describe_failures(runs):
        note(line)
    for line in (line for run in runs for table in run.tables for line in describe_findings(run, table)):
        note(line, "yellow")
    raise_unless_tuned(runs)
