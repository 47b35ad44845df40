"""This module renders reports as Markdown and CSV. Neither lets a name or a log turn into markup or a formula."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from kernelctl.bench.regression_gate import Change
from kernelctl.bench.results_reader import Run
from kernelctl.report.page import Section, Table, one_line

# An underscore inside a word is not markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )")


def markdown(sections: Sequence[Section]) -> str:
    """Return the sections as Markdown, without their charts."""
    blocks = []
    for section in sections:
        blocks += [
            f"{'###' if section.is_subsection else '##'} {_escaped(section.title)}",
            *map(_escaped, section.notes),
        ]
        blocks += [_markdown_table(section.table)] if section.table else []
    return "\n\n".join(blocks) + "\n"


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _markdown_table(table: Table) -> str:
    def cell(text: str) -> str:
        return _escaped(f"x{text}")[1:] if text[:1] in ("-", "+") else _escaped(text)  # a cell cannot start a list

    rule = [":--" if index < table.text_columns else "--:" for index in range(len(table.headings))]
    head, *body = ([cell(text) for text in row] for row in (table.headings, *table.cells()))
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))


def results_csv(runs: Sequence[Run], changes: Sequence[Change] = ()) -> str:
    """Return CSV with a line for each case, holding its figures as they were saved and the gate's verdict."""
    compared = {change.case.key: change for change in changes}
    records: list[list[Mapping[str, object]]] = []
    for run in runs:
        machine = {key: getattr(run.machine, key) for key in ("gpu", "driver", "compiler", "clock_mhz", "method")}
        for row in run.rows:
            figures = ("config", "source", "us", "noise", "no_pdl_us", "default_us", "flops", "bytes")
            own = {key: getattr(row, key) for key in figures}
            own |= {"in_model_us": row.in_model_us, "in_model_noise": row.in_model_us and row.in_model_noise}
            own["floor_us"] = row.floor_us
            own |= {"trouble": row.why_not_timed, "turns": row.turns, "disturbed": row.disturbed}
            live = {name: us for name, us in row.peers.items() if name not in row.recorded}
            peers = prefixed("peer", live) | prefixed("recorded", row.recorded_us)
            peers |= prefixed("peer_in_model", row.peers_in_model)
            gate = _verdict_columns(compared.pop(row.key, None))
            records.append([{"kernel": row.kernel}, prefixed("problem", row.problem), own, peers, gate, machine])
    for change in compared.values():
        case = change.case
        records.append(
            [{"kernel": case.kernel}, prefixed("problem", case.problem), {}, {}, _verdict_columns(change), {}]
        )
    return csv_of(records)


def _verdict_columns(change: Change | None) -> dict[str, object]:
    if not change:
        return {}
    chained, in_model = change.chained.to_json(), change.in_model.to_json() if change.in_model else {}
    columns = {key: chained[key] for key in ("baseline_us", "slowdown")} | {"verdict": change.verdict}
    return columns | {f"in_model_{key}": in_model[key] for key in ("baseline_us", "slowdown") if in_model}


def prefixed(prefix: str, values: Mapping[str, object]) -> dict[str, object]:
    """Return the mapping with `prefix.` before each key."""
    return {f"{prefix}.{key}": value for key, value in values.items()}


def csv_of(records: Iterable[Sequence[Mapping[str, object]]]) -> str:
    """Return CSV with a line for each record.

    A record is a sequence of groups of columns, the same in each. A column that only a later record has is placed with
    the rest of its group.
    """
    records = list(records)
    columns = list(dict.fromkeys(key for group in zip(*records, strict=True) for part in group for key in part))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    for record in records:
        values = {key: value for part in record for key, value in part.items()}
        writer.writerow(_csv_cell(values.get(column)) for column in columns)
    return text.getvalue()


def _csv_cell(value: object) -> object:
    """Return the value as a cell, with `'` before any text that a spreadsheet would take for a formula."""
    if not isinstance(value, str):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    text = one_line(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
