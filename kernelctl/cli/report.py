"""This is the `report` command, which shows saved benchmark results."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from kernelctl.bench.results_reader import Run, in_model_score, load_run, mean_speed_up
from kernelctl.cli import destination, options
from kernelctl.cli.baseline import gate_options, open_gate
from kernelctl.cli.output import print_json
from kernelctl.cli.report_sections import gate_section, run_sections, show
from kernelctl.errors import InputError, MachineError
from kernelctl.report.labels import by_kernel
from kernelctl.report.selectors import read_summaries, selector_section
from kernelctl.report.text import markdown, results_csv
from kernelctl.spec.fitted.storage import SUFFIX

SUFFIXES = {".md": "markdown", ".csv": "csv", ".html": "html", ".svg": "svg"}


@click.command("report")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RESULTS.json...")
@click.option(
    "--format",
    "form",
    type=click.Choice(["terminal", *SUFFIXES.values()], case_sensitive=False),
    help="svg is the speed-up chart alone.  [default: by the suffix of --out, or terminal]",
)
@destination.out
@click.option(
    "--journal/--no-journal", default=True, help="Add what the journal knows of these problems.  [default: yes]"
)
@gate_options
@options.as_json
def command(
    files: tuple[Path, ...],
    form: str | None,
    out: Path | None,
    journal: bool,
    baseline: Path | None,
    threshold: float | None,
    allow_different: bool,
    as_json: bool,
) -> None:
    """Show the results of `bench --json` in the terminal, or as Markdown, CSV or one HTML page. Needs no GPU.

    Given a KERNEL.selectors.json from beside a table, it shows what those fitted selectors lose.
    """
    form = form or (destination.format_of(out, SUFFIXES) if out else "terminal")
    if form == "terminal" and out:
        raise InputError("--out takes any --format but terminal")
    if as_json and form != "terminal" and not out:
        raise InputError(f"with --json, {form} needs --out")
    if form in ("html", "svg") and not (find_spec("matplotlib") and find_spec("jinja2")):
        raise MachineError(f"{form} needs matplotlib and Jinja2; run: pip install 'kernelctl[report]'")
    runs = [load_run(file) for file in files if not file.name.endswith(SUFFIX)]
    selectors = [each for file in files if file.name.endswith(SUFFIX) for each in read_summaries(file)]
    if len(runs) < len(files) and (baseline or form in ("csv", "svg")):
        raise InputError("fitted selectors are shown in the terminal, as Markdown or as HTML, and with no --baseline")
    gate = open_gate(baseline, threshold, allow_different)
    if gate and len(runs) > 1:
        raise InputError(f"--baseline is compared with one file of results, not {len(runs)}")
    changes = gate.changes(runs[0]) if gate else []

    if form == "csv":
        destination.deliver(results_csv(runs, changes), out)
    elif form == "svg":
        destination.deliver(_speed_up_chart(runs), out)
    else:
        sections = [gate_section(gate, changes)] if gate else []
        sections += [section for run in runs for section in run_sections(run, journal, with_charts=form == "html")]
        sections += [selector_section(each, with_charts=form == "html") for each in selectors]
        if form == "html":
            from kernelctl.report.html import html

            destination.deliver(html(sections), out)
        elif form == "markdown":
            destination.deliver(markdown(sections), out)
        elif not as_json:
            show(sections)
    if as_json:
        comparison = {"comparison": [change.to_json() for change in changes]} if gate else {}
        fitted = {"selectors": [each.to_json() for each in selectors]} if selectors else {}
        print_json({"runs": list(map(_summary, runs)), **comparison, **fitted})
    if gate:
        gate.enforce(changes)


def _summary(run: Run) -> dict[str, Any]:
    """Return what `--json` prints for one run."""
    kernels = {
        kernel: {
            "cases": len(rows),
            "over_default": mean_speed_up([(row.default_us, row.us) for row in rows]),
            "over_best_peer": mean_speed_up([(row.best_peer_us, row.us) for row in rows]),
            "over_best_peer_in_model": in_model_score(rows),
        }
        for kernel, rows in by_kernel(run.rows).items()
    }
    return {"file": run.file, "machine": asdict(run.machine), "kernels": kernels}


def _speed_up_chart(runs: Sequence[Run]) -> str:
    """Return the SVG of the speed-ups, for a single run of a single kernel."""
    from kernelctl.report.charts import speed_ups

    run = runs[0]
    if len(runs) > 1 or len(by_kernel(run.rows)) > 1:
        raise InputError("an SVG chart shows one kernel from one file; the HTML page takes any number")
    if not (chart := speed_ups(run.rows, f"{run.rows[0].kernel} on {run.machine.card}")):
        raise InputError(f"{run.file}: no case was timed")
    return chart.svg
