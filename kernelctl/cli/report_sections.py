"""This module builds the sections of a report, and prints them in a terminal."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kernelctl.bench.regression_gate import Change, RegressionGate, TimeChange
from kernelctl.bench.results_reader import Measurement, Run, in_model_score, live_over_recorded, mean_speed_up
from kernelctl.cli.output import print_table, say
from kernelctl.report.figures import microseconds, rate, share, speed_up
from kernelctl.report.journal_summary import Trial, failures, param_sensitivities, read_trials
from kernelctl.report.labels import ProblemLabels, by_kernel
from kernelctl.report.page import Chart, Section, Table, one_line
from kernelctl.spec.manifest.model import describe
from kernelctl.wording import counted

METHODS = {
    "cold-1": "Each time is the median per call over replays of a CUDA graph, with L2 cold, and with the configs and "
    "peers interleaved. Unless it is marked in-model, it is chained: the calls follow one another directly."
}
IN_MODEL = "A small kernel runs before each call, as a norm would in a model, and its own time is taken off."
FLOOR = "The floor is the longer of the bytes at the GPU's peak bandwidth and the flops at its peak tensor rate."


def show(sections: Sequence[Section]) -> None:
    """Print the sections in the terminal, without their charts."""
    for section in sections:
        say(one_line(section.title), "bold" if section.is_subsection else "bold underline")
        for text in section.notes:
            say(one_line(text))
        if table := section.table:
            say("")
            print_table([one_line(text) for text in table.headings], table.cells(), table.text_columns)
        say("")


def run_sections(run: Run, journal: bool, with_charts: bool) -> list[Section]:
    """Return the sections for one run. With `journal`, they include what the journal has on the same problems."""
    kernels = by_kernel(run.rows)
    sections = []
    if len(kernels) > 1 and (summary := _summary(run.rows)):
        sections.append(Section(f"All kernels ({Path(run.file).name})", [summary, *_recorded_notes(run.rows)]))
    for rows in kernels.values():
        sections += [_results(run, rows, with_charts), _times(rows), *_in_model_times(rows)]
        if not_timed := _not_timed(rows):
            sections.append(Section("Not timed", table=Table(["what", "why"], not_timed, 2), is_subsection=True))
        if disturbed := [[describe(row.problem), row.disturbed] for row in rows if row.disturbed]:
            table = Table(["problem", "why"], disturbed, 2)
            sections.append(Section("Timed on a busy GPU", table=table, is_subsection=True))
        if with_charts:
            sections.append(_configs(rows))
        trials = _trials_of(run, rows) if journal else []
        sections += [*_tunables(trials, with_charts), *_failures(trials)]
    return sections


def _results(run: Run, rows: Sequence[Measurement], with_charts: bool) -> Section:
    """Return one kernel's main section: its speed-ups, the machine and the method."""
    labels = ProblemLabels([row.problem for row in rows])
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
    return Section(
        title, list(filter(None, notes)), Table(headings, lines, 2), _charts(run, rows) if with_charts else ()
    )


def _times(rows: Sequence[Measurement]) -> Section:
    """Return the table of the times behind the speed-ups, which also names each problem's best peer."""
    labels = ProblemLabels([row.problem for row in rows])
    lines = [
        [
            labels(row.problem),
            row.best_peer and row.peer_label(row.best_peer),
            *map(microseconds, (row.us, row.no_pdl_us or row.us, row.default_us, row.best_peer_us)),
            speed_up(row.best_peer_us, row.us),
        ]
        for row in rows
    ]
    headings = ["problem", "best peer", "µs", "µs without PDL", "default µs", "peer µs", "vs best peer"]
    return Section("Chained times", _recorded_notes(rows), Table(headings, lines, 2), is_subsection=True)


def _in_model_times(rows: Sequence[Measurement]) -> list[Section]:
    """Return the section with one kernel's in-model times, or no section if its rows have none."""
    if not any(row.in_model_us for row in rows):
        return []
    labels = ProblemLabels([row.problem for row in rows])
    peers = list(dict.fromkeys(name for row in rows for name in row.peers_in_model))
    lines = []
    for row in rows:
        us = row.in_model_us
        line = [labels(row.problem), microseconds(us), f"{row.in_model_noise:.1%}" if us else None]
        line += [microseconds(row.floor_us), share(row.floor_us, us)]
        line += [microseconds(row.peers_in_model.get(name)) for name in peers]
        lines.append([*line, speed_up(row.best_peer_in_model_us, us)])
    headings = ["problem", "µs", "noise", "floor µs", "of floor", *(f"{name} µs" for name in peers), "vs best peer"]
    return [Section("In-model times", [IN_MODEL, FLOOR], Table(headings, lines, 1), is_subsection=True)]


def _recorded_notes(rows: Sequence[Measurement]) -> list[str]:
    return [f"{name} took {ratio:.3f} times its recorded time." for name, ratio in live_over_recorded(rows).items()]


def _charts(run: Run, rows: Sequence[Measurement]) -> list[Chart]:
    from kernelctl.report import charts

    return list(filter(None, [charts.speed_ups(rows), charts.roofline(rows, run.machine), charts.scaling(rows)]))


def _summary(rows: Sequence[Measurement]) -> str | None:
    """Return a sentence with the mean speed-ups, or None if there is nothing to compare with."""
    parts = []
    if mean := mean_speed_up([(row.default_us, row.us) for row in rows]):
        parts.append(f"{mean:.3f}x over the default config")
    if mean := mean_speed_up([(row.best_peer_us, row.us) for row in rows]):
        parts.append(f"{mean:.3f}x over the best peer")
        if any(row.no_pdl_us for row in rows):
            without = mean_speed_up([(row.best_peer_us, row.no_pdl_us or row.us) for row in rows])
            parts[-1] += f" ({without:.3f}x without dependent launch)"
    if mean := in_model_score(rows):
        parts.append(f"{mean:.3f}x over the best peer in-model")
    return f"Geometric mean speed-up: {', '.join(parts)}." if parts else None


def _not_timed(rows: Sequence[Measurement]) -> list[list[str]]:
    """Return each problem and each peer that has no time, with the reason."""
    problems = [[describe(row.problem), row.why_not_timed] for row in rows if row.why_not_timed]
    peers = {f"peer {name}": error for row in rows for name, error in row.peer_errors.items()}
    return problems + [[*pair] for pair in peers.items()]


def _configs(rows: Sequence[Measurement]) -> Section:
    labels = ProblemLabels([row.problem for row in rows])
    table = Table(["problem", "config"], [[labels(row.problem), row.config] for row in rows], 2)
    return Section("Chosen configs", table=table, is_subsection=True)


def _trials_of(run: Run, rows: Sequence[Measurement]) -> list[Trial]:
    """Return the journal's results for these rows' kernel and problems on the run's GPU model."""
    problems = {frozenset(row.problem.items()) for row in rows}
    trials = read_trials(rows[0].kernel)
    return [trial for trial in trials if trial.gpu == run.machine.gpu and frozenset(trial.problem.items()) in problems]


def _tunables(trials: Sequence[Trial], with_charts: bool) -> list[Section]:
    """Return the section on how each tunable affects time, or no section if the journal does not show that."""
    if not (found := param_sensitivities(trials)):
        return []
    lines = [
        [each.variant, each.param, ", ".join(f"{value}: {ratio - 1:+.0%}" for value, ratio in each.ratios.items())]
        for each in found
    ]
    notes = [
        f"From {counted(len(trials), 'result')} in this machine's journal: how much slower the best config with each "
        "value is than its variant's best, as a geometric mean over the problems where it was tried."
    ]
    if with_charts:
        from kernelctl.report import charts

        return [Section("Tunables", notes, charts=list(filter(None, [charts.tunables(found)])), is_subsection=True)]
    return [
        Section("Tunables", notes, Table(["variant", "tunable", "cost of each value"], lines, 3), is_subsection=True)
    ]


def _failures(trials: Sequence[Trial]) -> list[Section]:
    """Return the section on the configs that failed, or no section if none did."""
    lines = [
        [fault.cause, f"{trial.variant} {describe(trial.config)}", fault.detail, str(count)]
        for trial, fault, count in failures(trials)
    ]
    table = Table(["cause", "first config", "detail", "count"], lines, 3)
    return [Section("Configs that failed", table=table, is_subsection=True)] if lines else []


def gate_section(gate: RegressionGate, changes: Sequence[Change]) -> Section:
    """Return the section with the regression gate's verdicts, the slower cases first."""
    counts = Counter({"slower": 0})
    counts.update(change.verdict for change in changes)
    labels = {
        k: ProblemLabels([row.problem for row in rows]) for k, rows in by_kernel([c.case for c in changes]).items()
    }
    has_in_model = any(change.in_model for change in changes)
    lines = [
        [
            f"{change.case.kernel} {labels[change.case.kernel](change.case.problem)}",
            change.verdict,
            *_change_cells(change.chained),
            *(_change_cells(change.in_model or TimeChange()) if has_in_model else []),
        ]
        for change in sorted(changes, key=lambda change: change.verdict != "slower")
    ]
    totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    notes = [f"{totals}, at a threshold of {100 * gate.threshold:g}%.", f"Baseline: {gate.baseline.machine}."]
    headings = ["baseline µs", "µs", "change", "noise"]
    headings += [f"in-model {heading}" for heading in headings if has_in_model]
    table = Table(["problem", "verdict", *headings], lines, 2)
    return Section(f"Against {Path(gate.baseline.file).name}", notes, table)


def _change_cells(change: TimeChange) -> list[str | None]:
    return [
        microseconds(change.old_us),
        microseconds(change.new_us),
        None if change.slowdown is None else f"{change.slowdown:+.1%}",
        None if change.noise is None else f"±{change.noise:.1%}",
    ]
