"""What a report says, and how it looks in a terminal."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kernelctl.bench.regression_gate import Change, RegressionGate
from kernelctl.bench.results_reader import Measurement, Run, mean_speed_up
from kernelctl.cli.output import microseconds, print_table, rate, say, speed_up
from kernelctl.report.journal_summary import Trial, failures, param_sensitivities, read_trials
from kernelctl.report.labels import Labels, by_kernel
from kernelctl.report.page import Chart, Section, Table, one_line
from kernelctl.spec.manifest.model import describe

METHODS = {
    "cold-1": "Each time is the median per call over replays of a CUDA graph, with L2 cold and contestants interleaved."
}


def show(sections: Sequence[Section]) -> None:
    for section in sections:
        say(one_line(section.title), "bold" if section.is_part else "bold underline")
        for text in section.notes:
            say(one_line(text))
        if table := section.table:
            say("")
            print_table([one_line(text) for text in table.headings], table.cells(), table.text_columns)
        say("")


def run_sections(run: Run, journal: bool, drawn: bool) -> list[Section]:
    sections = []
    for rows in by_kernel(run.rows).values():
        sections.append(_results(run, rows, drawn))
        if trouble := _trouble(rows):
            sections.append(Section("Not timed", table=Table(["what", "why"], trouble, 2), is_part=True))
        if drawn:
            sections.append(_configs(rows))
        trials = _trials_of(run, rows) if journal else []
        sections += [*_tunables(trials, drawn), *_failures(trials)]
    return sections


def _results(run: Run, rows: Sequence[Measurement], drawn: bool) -> Section:
    labels = Labels([row.problem for row in rows])
    peers = list(dict.fromkeys(row.peer_label(name) for row in rows for name in row.peers))
    lines = []
    for row in rows:
        times = {row.peer_label(name): us for name, us in row.peers.items()}
        line = [labels(row.problem), row.source, microseconds(row.us), f"{row.noise:.1%}" if row.us else None]
        line += [rate(row.flops, row.bytes, row.us), speed_up(row.default_us, row.us)]
        lines.append(line + [speed_up(times.get(name), row.us) for name in peers])
    headings = ["problem", "config", "µs", "noise", "rate", "vs default", *(f"vs {name}" for name in peers)]
    notes = [_summary(rows), f"{run.machine}.", METHODS.get(run.machine.method)]
    notes.append(f"Unless a row says otherwise: {describe(labels.usual)}." if labels.usual else None)
    title = f"{rows[0].kernel} ({Path(run.file).name})"
    return Section(title, list(filter(None, notes)), Table(headings, lines, 2), _charts(run, rows) if drawn else ())


def _charts(run: Run, rows: Sequence[Measurement]) -> list[Chart]:
    from kernelctl.report import charts

    return list(filter(None, [charts.speed_ups(rows), charts.roofline(rows, run.machine), charts.scaling(rows)]))


def _summary(rows: Sequence[Measurement]) -> str | None:
    parts = []
    if mean := mean_speed_up([(row.default_us, row.us) for row in rows]):
        parts.append(f"{mean:.3f}x over the default config")
    if mean := mean_speed_up([(row.best_peer_us, row.us) for row in rows]):
        parts.append(f"{mean:.3f}x over the best peer")
        if any(row.no_pdl_us for row in rows):
            without = mean_speed_up([(row.best_peer_us, row.no_pdl_us or row.us) for row in rows])
            parts[-1] += f" ({without:.3f}x without dependent launch)"
    return f"Geometric mean speed-up: {', '.join(parts)}." if parts else None


def _trouble(rows: Sequence[Measurement]) -> list[list[str]]:
    peers = {f"peer {name}": error for row in rows for name, error in row.peer_errors.items()}
    return [[describe(row.problem), row.trouble] for row in rows if row.trouble] + [[*pair] for pair in peers.items()]


def _configs(rows: Sequence[Measurement]) -> Section:
    labels = Labels([row.problem for row in rows])
    table = Table(["problem", "config"], [[labels(row.problem), row.config] for row in rows], 2)
    return Section("Chosen configs", table=table, is_part=True)


def _trials_of(run: Run, rows: Sequence[Measurement]) -> list[Trial]:
    problems = {frozenset(row.problem.items()) for row in rows}
    trials = read_trials(rows[0].kernel)
    return [trial for trial in trials if trial.gpu == run.machine.gpu and frozenset(trial.problem.items()) in problems]


def _tunables(trials: Sequence[Trial], drawn: bool) -> list[Section]:
    if not (found := param_sensitivities(trials)):
        return []
    lines = [
        [each.variant, each.param, ", ".join(f"{value}: {ratio - 1:+.0%}" for value, ratio in each.ratios.items())]
        for each in found
    ]
    notes = [
        f"From {len(trials):,} results in this machine's journal: how much slower the best config with each value is "
        "than its variant's best, as a geometric mean over the problems where it was tried."
    ]
    if drawn:
        from kernelctl.report import charts

        return [Section("Tunables", notes, charts=list(filter(None, [charts.tunables(found)])), is_part=True)]
    return [Section("Tunables", notes, Table(["variant", "tunable", "cost of each value"], lines, 3), is_part=True)]


def _failures(trials: Sequence[Trial]) -> list[Section]:
    lines = [
        [fault.cause, f"{trial.variant} {describe(trial.config)}", fault.detail, str(count)]
        for trial, fault, count in failures(trials)
    ]
    table = Table(["cause", "first config", "detail", "count"], lines, 3)
    return [Section("Configs that failed", table=table, is_part=True)] if lines else []


def gate_section(gate: RegressionGate, changes: Sequence[Change]) -> Section:
    counts = Counter({"slower": 0})
    counts.update(change.verdict for change in changes)
    labels = {k: Labels([row.problem for row in rows]) for k, rows in by_kernel([c.case for c in changes]).items()}
    lines = [
        [
            f"{change.case.kernel} {labels[change.case.kernel](change.case.problem)}",
            change.verdict,
            microseconds(change.old_us),
            microseconds(change.new_us),
            None if change.slowdown is None else f"{change.slowdown:+.1%}",
            None if change.noise is None else f"±{change.noise:.1%}",
        ]
        for change in sorted(changes, key=lambda change: change.verdict != "slower")
    ]
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    notes = [f"{tally}, at a threshold of {100 * gate.threshold:g}%.", f"Baseline: {gate.baseline.machine}."]
    table = Table(["problem", "verdict", "baseline µs", "µs", "change", "noise"], lines, 2)
    return Section(f"Against {Path(gate.baseline.file).name}", notes, table)
