"""Running the search on a recorded space, where looking up a time stands for measuring it."""

import csv
import gzip
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelctl.errors import InputError
from kernelctl.spec.expr import Value
from kernelctl.tune.search import BATCH, Search
from kernelctl.tune.surrogate import Column

TIME = "time_ms"
MAX_ROWS = 200_000


@dataclass(frozen=True)
class Recording:
    columns: Sequence[Column]
    times: Sequence[float | None]  # None for a config that fails

    def best(self, rows: Sequence[int] | None = None) -> float:
        """Infinite if every one fails."""
        return min(time or math.inf for time in (self.times if rows is None else [self.times[row] for row in rows]))


def replay(recording: Recording, budget: int, seed: int, batch: int = BATCH) -> list[int]:
    """The rows that one run evaluates, in order."""
    if budget >= len(recording.times):
        return list(range(len(recording.times)))
    search = Search(recording.columns, seed)
    rows: list[int] = []
    while len(rows) < budget:
        for row in search.ask(min(batch, budget - len(rows))):
            search.tell(row, recording.times[row])
            rows.append(row)
    return rows


def read_recording(path: Path) -> Recording:
    """CSV, gzipped or not: a column for each tunable, and `time_ms`, which is empty where the config fails."""
    configs: list[list[Value]] = []
    times: list[float | None] = []
    try:
        with path.open("rb") as file:
            opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
        with opener(path, "rt", encoding="utf-8-sig", newline="") as text:
            reader = csv.reader(text)
            header = [name.strip() for name in next(reader, [])]
            if header.count(TIME) != 1 or len(header) < 2:
                raise InputError(f"{path}: the header must name the tunables and one column {TIME}")
            for cells in filter(None, reader):
                where = f"{path}: line {reader.line_num}"
                if len(cells) != len(header):
                    raise InputError(f"{where}: expected {len(header)} values, found {len(cells)}")
                if len(times) == MAX_ROWS:
                    raise InputError(f"{path}: more than the limit of {MAX_ROWS:,} configs")
                times.append(_time(cells.pop(header.index(TIME)).strip(), where))
                configs.append([_value(cell.strip()) for cell in cells])
    except (OSError, EOFError, UnicodeDecodeError, zlib.error, csv.Error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if not any(times):
        raise InputError(f"{path}: no config has a time")
    return Recording(list(zip(*configs, strict=True)), times)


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
    if isinstance(time, str) or time <= 0:
        raise InputError(f"{where}: {TIME} must be a positive number, or empty for a failure, not {cell!r}")
    return float(time)
