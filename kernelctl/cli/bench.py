"""This is the `bench` command, which times the chosen configs against the default and the peers."""

from functools import cache
from pathlib import Path
from typing import Any

import click

from kernelctl.bench.compare import compare
from kernelctl.bench.recorded_peers import RecordedPeers
from kernelctl.bench.results import machine_of, peer_times, results_of
from kernelctl.bench.results_reader import read_machine, read_run
from kernelctl.cli import compile_options, options
from kernelctl.cli.baseline import gate_options, open_gate
from kernelctl.cli.output import note, print_json, print_table, say
from kernelctl.cli.report_sections import gate_section, show
from kernelctl.errors import KernelctlError
from kernelctl.measure.local_runner import LocalRunner
from kernelctl.report.figures import microseconds, rate, share, speed_up
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.runtime.loading import store_for
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Manifest, describe
from kernelctl.spec.tables.folders import table_folders
from kernelctl.spec.workload import benchmark_sizes, resolve_tasks


@click.command("bench")
@click.argument("subjects", nargs=-1, required=True, metavar="[KERNEL or WORKLOAD]...")
@options.problem
@options.tables
@click.option("--peers/--no-peers", default=True, help="Also time the peers that the manifest names.  [default: yes]")
@click.option(
    "--recorded",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Recorded times of peers, which count where the peer was not timed in this run.",
)
@gate_options
@options.sms
@compile_options.compile_deadline
@options.as_json
def command(
    subjects: tuple[str, ...],
    values: tuple[str, ...],
    tables: tuple[Path, ...],
    peers: bool,
    recorded: Path | None,
    baseline: Path | None,
    threshold: float | None,
    allow_different: bool,
    sms: int | None,
    compile_deadline: float | None,
    as_json: bool,
) -> None:
    """Time the config that lookup chooses against the default and the kernel's peers, interleaved."""
    tasks = [each for task in resolve_tasks(subjects, values) for each in benchmark_sizes(task)]
    folders = table_folders(tables)

    @cache
    def store(manifest: Manifest) -> JitStore:
        return store_for(manifest, folders, compile_deadline)

    stores = [store(task.manifest) for task in tasks]
    recorded_peers = RecordedPeers(recorded) if recorded else None
    gate = open_gate(baseline, threshold, allow_different)
    rows = []
    with LocalRunner(on_wait=lambda: note("waiting for another kernelctl run on this GPU"), benchmark=True) as runner:
        if recorded_peers:
            recorded_peers.check_is_for(runner.card.gpu)
        if gate:
            gate.check_comparable(read_machine(DocValue(machine_of(runner.card, sms), "this run")))
        for task, task_store in zip(tasks, stores, strict=True):
            rows.append(row := compare(runner, task_store, task.problem, task.sms or sms, peers))
            if task.sms:  # so that reports and the gate tell it from the same problem under another cap
                row["problem"]["sms"] = task.sms
            if recorded_peers:
                row["recorded_peers"] = recorded_peers.times(task)
            result = row.get("error") or row.get("skipped") or f"{microseconds(row['us'])} µs"
            note(f"[{len(rows)}/{len(tasks)}] {_label(row)}: {result}")
    results = results_of(runner.card, rows, sms)
    changes = gate.changes(read_run(DocValue(results, "this run"))) if gate else []
    if as_json:
        print_json(results | ({"comparison": [change.to_json() for change in changes]} if gate else {}))
    else:
        _show(results)
        if gate:
            say("")
            show([gate_section(gate, changes)])
    for name, error in {name: error for row in rows for name, error in row.get("peer_errors", {}).items()}.items():
        note(f"{name} was left out of some rows: {error}", "yellow")
    if failed := [_label(row) for row in rows if "error" in row]:
        raise KernelctlError(f"the kernel failed on {', '.join(failed)}")
    if gate:
        gate.enforce(changes)


def _label(row: dict[str, Any]) -> str:
    return f"{row['kernel']} {describe(row['problem'])}"


def _show(results: dict[str, Any]) -> None:
    """Print the results as a table, followed by the machine and the score."""
    live = dict.fromkeys(name for row in results["rows"] for name in row["peers"])
    peers = list(dict.fromkeys(name for row in results["rows"] for name in peer_times(row)))
    lines = []
    for row in results["rows"]:
        us = row["us"]
        line = [_label(row), row.get("source"), microseconds(us), us and f"{row['noise']:.1%}"]
        line += [rate(row["flops"], row["bytes"], us), speed_up(row["default_us"], us)]
        best_in_model = min(row["peers_in_model"].values(), default=None)
        line += [microseconds(row["in_model_us"]), share(row["floor_us"], row["in_model_us"])]
        line.append(speed_up(best_in_model, row["in_model_us"]))
        for name in peers:
            line += [microseconds(peer_times(row).get(name)), speed_up(peer_times(row).get(name), us)]
        lines.append(line)
    headings = ["problem", "config", "chained µs", "noise", "rate", "vs default", "in-model µs"]
    headings += ["of floor", "vs best in-model"]
    for name in peers:
        headings += [f"{name} µs" + ("" if name in live else " (recorded)"), f"vs {name}"]
    print_table(headings, lines, 2)
    machine = results["machine"]
    say(f"\n{machine['card']}, CUDA driver {machine['driver']}, {machine['compiler']}, method {machine['method']}")
    if results["score_in_model"]:
        say(f"In-model speed relative to the best peer, geometric mean: {results['score_in_model']:.3f}", "bold")
    if results["score"]:
        without = f" ({results['score_no_pdl']:.3f} without dependent launch)" if results["score_no_pdl"] else ""
        say(f"Chained speed relative to the best peer, geometric mean: {results['score']:.3f}{without}", "bold")
    for name, ratio in results["live_over_recorded"].items():
        say(f"{name} took {ratio:.3f} times its recorded time in this run")
