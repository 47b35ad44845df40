"""This module assembles the JSON that `bench --json` prints."""

import statistics
from collections import defaultdict
from typing import Any

from kernelctl.compiler.backends import nvrtc
from kernelctl.device.context import DeviceInfo
from kernelctl.spec.entry import METHOD

FORMAT = 2  # format 1 has no in-model times

Row = dict[str, Any]


def machine_of(card: DeviceInfo, sms: int | None) -> dict[str, Any]:
    """Return the description of the GPU, the compiler and the timing method that the results carry."""
    cap = {"sms_cap": sms} if card.gpu.cap(sms) else {}
    return {**card.to_json(), "compiler": nvrtc.version(), "method": METHOD, **cap}


def results_of(card: DeviceInfo, rows: list[Row], sms: int | None = None) -> dict[str, Any]:
    """Return the whole JSON document for these rows, with their scores."""
    drifts = defaultdict(list)
    for row in rows:
        for name in row["peers"].keys() & row.get("recorded_peers", {}).keys():
            drifts[name].append(row["peers"][name] / row["recorded_peers"][name])
    return {
        "format": FORMAT,
        "machine": machine_of(card, sms),
        "score": score(rows, "us"),
        "score_in_model": _score([(row["peers_in_model"], row["in_model_us"]) for row in rows]),
        "score_no_pdl": score(rows, "no_pdl_us", "us") if any("no_pdl_us" in row for row in rows) else None,
        "live_over_recorded": {name: round(statistics.geometric_mean(drifts[name]), 4) for name in sorted(drifts)},
        "rows": rows,
    }


def peer_times(row: Row) -> dict[str, float]:
    """Return each peer's microseconds. A time from the same run takes the place of a recorded one."""
    return {**row.get("recorded_peers", {}), **row["peers"]}


def score(rows: list[Row], *time_keys: str) -> float | None:
    """Return the score by chained times. Ours in a row is that under the first of `time_keys` that the row has."""
    return _score([(peer_times(row), next(row[key] for key in time_keys if key in row)) for row in rows])


def _score(times: list[tuple[dict[str, float], float | None]]) -> float | None:
    """Return the geometric mean of the best peer's time over ours, so that above 1 is faster."""
    ratios = [min(peers.values()) / us for peers, us in times if us and peers]
    return round(statistics.geometric_mean(ratios), 4) if ratios else None
