"""The results of one `bench` run, as its JSON has them."""

import statistics
from collections import defaultdict
from typing import Any

from kernelctl.compiler.backends import nvrtc
from kernelctl.device.context import DeviceInfo
from kernelctl.measure.results import METHOD

FORMAT = 1

Row = dict[str, Any]


def machine_of(card: DeviceInfo, sms: int | None) -> dict[str, Any]:
    cap = {"sms_cap": sms} if card.gpu.cap(sms) else {}
    return {**card.to_json(), "compiler": nvrtc.version(), "method": METHOD, **cap}


def results_of(card: DeviceInfo, rows: list[Row], sms: int | None = None) -> dict[str, Any]:
    drifts = defaultdict(list)
    for row in rows:
        for name in row["peers"].keys() & row.get("recorded_peers", {}).keys():
            drifts[name].append(row["peers"][name] / row["recorded_peers"][name])
    return {
        "format": FORMAT,
        "machine": machine_of(card, sms),
        "score": score(rows, "us"),
        "score_no_pdl": score(rows, "no_pdl_us", "us") if any("no_pdl_us" in row for row in rows) else None,
        "live_over_recorded": {name: round(statistics.geometric_mean(drifts[name]), 4) for name in sorted(drifts)},
        "rows": rows,
    }


def peer_times(row: Row) -> dict[str, float]:
    """A time from the same run goes before a recorded one."""
    return {**row.get("recorded_peers", {}), **row["peers"]}


def score(rows: list[Row], *keys: str) -> float | None:
    """The geometric mean of the best peer's time over ours, from the first key that a row has. Above 1 is faster."""
    ours = [next(row[key] for key in keys if key in row) for row in rows]
    ratios = [min(peer_times(row).values()) / us for row, us in zip(rows, ours, strict=True) if us and peer_times(row)]
    return round(statistics.geometric_mean(ratios), 4) if ratios else None
