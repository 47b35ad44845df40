"""This module reads recorded spaces from CSV, T4, KTT's results and Kernel Tuner's cache files, gzipped or not."""

import codecs
import csv
import gzip
import io
import json
import math
import statistics
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from kernelctl.errors import InputError
from kernelctl.files import read_input, read_limited
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.expr.tree import Value
from kernelctl.spec.json_text import parse_json
from kernelctl.tuner.search.gaussian_process import Column
from kernelctl.wording import counted

TIME = "time_ms"
MAX_ROWS = 200_000
MAX_BYTES = 512 << 20
MIN_TIME, MAX_TIME = 1e-100, 1e100  # in any unit, so that no sum or ratio of times overflows

_MS_PER_UNIT = {
    spelling: ms
    for ms, spellings in {
        1e3: "s sec second seconds",
        1.0: "ms msec millisecond milliseconds miliseconds",  # Kernel Tuner's T4 files spell it with one l
        1e-3: "us µs usec microsecond microseconds",
        1e-6: "ns nsec nanosecond nanoseconds",
    }.items()
    for spelling in spellings.split()
}
_INVALIDITY = ["correct", "compile", "runtime", "timeout", "correctness", "constraints"]
_KTT_STATUSES = ["Ok", "ComputationFailed", "ValidationFailed", "CompilationFailed", "DeviceLimitsExceeded"]
_ERRORS = ["InvalidConfig", "CompilationFailedConfig", "RuntimeFailedConfig"]


@dataclass(frozen=True)
class RecordedSpace:
    """A `RecordedSpace` has a row for each config of a search space, with its time in milliseconds."""

    columns: Sequence[Column]
    times: Sequence[float | None]  # None for a config that fails
    illegal: frozenset[int] = frozenset()  # rows that break a restriction, and so are no part of the space

    @property
    def legal(self) -> list[int]:
        """Return the rows that are part of the space."""
        return [row for row in range(len(self.times)) if row not in self.illegal]

    def best(self, rows: Sequence[int] | None = None) -> float:
        """Return the best time of these rows, or of all. It is infinite if every one fails."""
        return min(time or math.inf for time in (self.times if rows is None else [self.times[row] for row in rows]))


class _Row(NamedTuple):
    config: Mapping[str, Value]
    time: float | None
    is_legal: bool = True


def read_recorded_space(path: Path) -> RecordedSpace:
    """Return the space in a file, whose format is told by its contents."""
    data = read_input(path, MAX_BYTES)
    rows: list[_Row] = []
    try:
        if data.startswith(b"\x1f\x8b"):
            data = read_limited(gzip.GzipFile(fileobj=io.BytesIO(data)), MAX_BYTES, f"{path}, unpacked")
        data = data.removeprefix(codecs.BOM_UTF8)
        for row in _rows(data, path):
            if len(rows) == MAX_ROWS:
                raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} configs")
            rows.append(row)
    except (OSError, EOFError, UnicodeDecodeError, zlib.error, csv.Error, ElementTree.ParseError) as error:
        raise InputError(f"{path}: {error}") from None
    if not any(row.time for row in rows):
        raise InputError(f"{path}: no config has a time")
    if not (names := dict.fromkeys(name for row in rows for name in row.config)):
        raise InputError(f"{path}: no config has a tunable")
    illegal = frozenset(index for index, row in enumerate(rows) if not row.is_legal)
    return RecordedSpace(
        [[row.config.get(name) for row in rows] for name in names], [row.time for row in rows], illegal
    )


def _rows(data: bytes, path: Path) -> Iterator[_Row]:
    if data.lstrip().startswith(b"<"):
        return _ktt_rows(_ktt_xml(data.lstrip(), path))
    if data.lstrip().startswith(b"{") or ".json" in path.name.lower():
        return _json_rows(data.rstrip(), path)
    return _csv_rows(data.decode(), path)


def _csv_rows(text: str, path: Path) -> Iterator[_Row]:
    """Yield the rows of CSV that has a column for each tunable, and `time_ms`, which is empty for a failure."""
    delimiter = max(",;\t", key=text.lstrip("\r\n ").partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    lines = (cells for line in reader if any(cells := [cell.strip() for cell in line]))
    header = [TIME if match(name, [TIME]) else name for name in next(lines, [])]
    if header.count(TIME) != 1 or sum(map(bool, header)) < 2:
        raise InputError(f"{path}: the header must name the tunables and one column {TIME}, on the first line")
    for cells in lines:
        where = f"{path}: line {reader.line_num}"
        if len(cells) != len(header):
            raise InputError(f"{where}: expected {counted(len(header), 'value')}, found {len(cells)}")
        config = {str(column): _value(cell) for column, cell in enumerate(cells) if header[column] not in ("", TIME)}
        yield _Row(config, _time(cells[header.index(TIME)], where))


def _json_rows(data: bytes, path: Path) -> Iterator[_Row]:
    # Kernel Tuner appends each entry with a comma, and closes the file only when it finishes.
    document = parse_json(data[:-1] + b"}}" if data.endswith(b",") else data, path)
    if "tune_params_keys" in document.pairs():
        return _cache_rows(document)
    if "results" in document.pairs():
        return _t4_rows(document)
    if "Results" in document.pairs():
        return _ktt_rows(document)
    raise document.error(
        "neither T4, which has `results`, nor KTT's, which has `Results`, nor a Kernel Tuner cache, "
        "which has `tune_params_keys`"
    )


def _ktt_xml(data: bytes, path: Path) -> DocValue:
    """Return KTT's XML results in the layout of its JSON."""
    text = data.decode()
    if "<!DOCTYPE" in text or (root := ElementTree.fromstring(text)).tag != "TuningData":
        raise InputError(f"{path}: expected KTT's XML results, which are one <TuningData> with no DOCTYPE")
    results = [
        {
            **result.attrib,
            "TotalDuration": _value(result.get("TotalDuration", "")),
            "Configuration": [pair.attrib for pair in result.iterfind("Configuration/Pair")],
        }
        for result in root.iterfind("Results/KernelResult")
    ]
    metadata = next((each.attrib for each in root.iterfind("Metadata")), {})
    return DocValue({"Metadata": metadata, "Results": results}, str(path))


def _ktt_rows(document: DocValue) -> Iterator[_Row]:
    """Yield the rows of KTT's own results. A config that KTT ran several times has its median, unless it failed."""
    unit, results = _ms_per(_at(_at(document, "Metadata"), "TimeUnit")) or 1, _at(document, "Results").elements()
    if len(kernels := {str(_at(result, "KernelName").value) for result in results}) > 1:
        raise document.error(f"the results are of several kernels: {', '.join(sorted(kernels))}")
    runs: dict[frozenset[tuple[str, Value]], tuple[dict[str, Value], list[float]]] = {}
    for result in results:
        pairs = _at(result, "Configuration").elements()
        config = {_at(pair, "Name").text(): _tunable(_at(pair, "Value")) for pair in pairs}
        is_ok = _at(result, "Status").choice(_KTT_STATUSES, "status") == "Ok"
        time = unit * _positive(_at(result, "TotalDuration")) if is_ok else math.inf
        runs.setdefault(frozenset(config.items()), (config, []))[1].append(time)
    for config, times in runs.values():
        yield _Row(config, None if math.inf in times else statistics.median(times))


def _t4_rows(document: DocValue) -> Iterator[_Row]:
    file_unit = _ms_per(_at(_at(document, "metadata"), "timeunit"))
    for result in _at(document, "results").elements():
        given = _at(result, "configuration")
        if not given.pairs():
            raise given.expected("the tunables' values")
        config = {name: _tunable(_at(given, name)) for name in given.pairs()}
        invalidity = _at(result, "invalidity").choice(_INVALIDITY)
        if invalidity != "correct" or _at(result, "correctness").value == 0:
            yield _Row(config, None, invalidity != "constraints")
            continue
        yield _Row(config, _t4_time(result, file_unit))


def _t4_time(result: DocValue, file_unit: float | None) -> float:
    """Return a correct result's time in milliseconds. A measurement's own unit comes before the file's.

    The time is the measurement named `time`, or else an objective that is in a unit of time, or else the mean runtime.
    """
    measurements = _at(result, "measurements").elements()
    objectives = [each.value for each in _at(result, "objectives").elements()]
    in_time_units = [each for each in measurements if match(_at(each, "unit").value, _MS_PER_UNIT)]
    chosen = [each for each in measurements if match(_at(each, "name").value, ["time"])]
    chosen += [each for each in in_time_units if _at(each, "name").value in objectives]
    if chosen:
        return (_ms_per(_at(chosen[0], "unit")) or file_unit or 1) * _positive(_at(chosen[0], "value"))
    if not (runtimes := _at(_at(result, "times"), "runtimes").elements()):
        raise result.error("a correct result needs a measurement named time, or times.runtimes")
    units = {file_unit} if file_unit else {_ms_per(_at(each, "unit")) for each in in_time_units}
    if len(units) > 1:
        raise result.error("the measurements have several units of time; give that of runtimes in metadata.timeunit")
    return (next(iter(units), None) or 1) * statistics.fmean(map(_positive, runtimes))


def _ms_per(unit: DocValue) -> float | None:
    """Return how many milliseconds a unit is, or None if none is stated."""
    return None if unit.value in (None, "") else _MS_PER_UNIT[unit.choice(_MS_PER_UNIT, "unit")]


def _cache_rows(document: DocValue) -> Iterator[_Row]:
    names = [item.text() for item in _at(document, "tune_params_keys").elements()]
    cache = _at(document, "cache")
    for key in cache.pairs():
        entry = _at(cache, key)
        config = {name: _tunable(_at(entry, name)) for name in names}
        time = _at(entry, "time")
        if error := _at(entry, "__error__").value or match(time.value, _ERRORS):
            yield _Row(config, None, error != "InvalidConfig")
        else:
            yield _Row(config, _positive(time))


def _at(item: DocValue, key: str) -> DocValue:
    return item.child(key, item.pairs().get(key))


def _tunable(item: DocValue) -> Value:
    if item.value is None:
        raise item.expected("a value")
    return _value(item.value.strip() if isinstance(item.value, str) else json.dumps(item.value))


def _positive(item: DocValue) -> float:
    if not MIN_TIME < (time := item.number()) < MAX_TIME:
        raise item.expected("a positive time")
    return time


def _value(cell: str) -> Value:
    for kind in (int, float):
        try:
            return kind(cell) if math.isfinite(kind(cell)) else cell
        except (ValueError, OverflowError):
            continue
    return cell


def _time(cell: str, where: str) -> float | None:
    time = _value(cell)
    if time == "":
        return None
    if isinstance(time, str) or not MIN_TIME < time < MAX_TIME:
        raise InputError(f"{where}: {TIME} must be a positive number, or empty for a failure, not {cell!r}")
    return float(time)
