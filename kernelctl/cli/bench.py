from functools import cache
from pathlib import Path
from typing import Any

import click

from kernelctl.bench.compare import compare, report
from kernelctl.cli import options
from kernelctl.cli.output import microseconds, note, print_json, print_table, rate, say, speed_up
from kernelctl.errors import KernelctlError
from kernelctl.measure.rig import Rig
from kernelctl.runtime.catalog import SourceCatalog
from kernelctl.spec.manifest import Manifest, describe
from kernelctl.spec.table import find_tables
from kernelctl.spec.workload import resolve_tasks


@click.command("bench")
@click.argument("subjects", nargs=-1, required=True, metavar="[KERNEL or WORKLOAD]...")
@options.problem
@options.tables
@click.option("--peers/--no-peers", default=True, help="Also time the peers that the manifest names.  [default: yes]")
@options.sms
@options.as_json
def command(
    subjects: tuple[str, ...],
    values: tuple[str, ...],
    tables: tuple[Path, ...],
    peers: bool,
    sms: int | None,
    as_json: bool,
) -> None:
    """Time the config that lookup chooses against the default and the kernel's peers, interleaved."""
    tasks = resolve_tasks(subjects, values)
    folders = options.tables_to_read(tables)

    @cache
    def catalog(manifest: Manifest) -> SourceCatalog:
        return SourceCatalog(manifest, find_tables(manifest, folders))

    catalogs = [catalog(task.manifest) for task in tasks]
    rows = []
    with Rig(on_wait=lambda: note("waiting for another kernelctl run on this GPU")) as rig:
        for task, its_catalog in zip(tasks, catalogs, strict=True):
            rows.append(row := compare(rig, its_catalog, task.problem, sms, peers))
            result = row.get("error") or row.get("skipped") or f"{microseconds(row['us'])} µs"
            note(f"[{len(rows)}/{len(tasks)}] {_label(row)}: {result}")
    results = report(rig.card, rows)
    if as_json:
        print_json(results)
    else:
        _show(results)
    for name, error in {name: error for row in rows for name, error in row.get("peer_errors", {}).items()}.items():
        note(f"{name} was left out of some rows: {error}", "yellow")
    if failed := [_label(row) for row in rows if "error" in row]:
        raise KernelctlError(f"the kernel failed on {', '.join(failed)}")


def _label(row: dict[str, Any]) -> str:
    return f"{row['kernel']} {describe(row['problem'])}"


def _show(results: dict[str, Any]) -> None:
    peers = list(dict.fromkeys(name for row in results["rows"] for name in row["peers"]))
    lines = []
    for row in results["rows"]:
        us = row["us"]
        line = [_label(row), row.get("source"), microseconds(us), us and f"{row['noise']:.1%}"]
        line += [rate(row["flops"], row["bytes"], us), speed_up(row["default_us"], us)]
        for name in peers:
            line += [microseconds(row["peers"].get(name)), speed_up(row["peers"].get(name), us)]
        lines.append(line)
    headings = ["problem", "config", "µs", "noise", "rate", "vs default"]
    print_table([*headings, *(text for name in peers for text in (f"{name} µs", f"vs {name}"))], lines, 2)
    machine = results["machine"]
    say(f"\n{machine['card']}, CUDA driver {machine['driver']}, {machine['compiler']}, method {machine['method']}")
    if results["score"]:
        without = f" ({results['score_no_pdl']:.3f} without dependent launch)" if results["score_no_pdl"] else ""
        say(f"Speed relative to the best peer, geometric mean: {results['score']:.3f}{without}", "bold")
