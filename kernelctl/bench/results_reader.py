"""The JSON of a `bench` run, read back and checked."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelctl.bench.results import FORMAT
from kernelctl.spec.document import DocMapping, DocValue
from kernelctl.spec.json_text import read_json
from kernelctl.spec.manifest.model import Problem, describe

_LEAST, _MOST = 1e-6, 1e24  # of a time or a count, so that every ratio of two is finite


@dataclass(frozen=True)
class Machine:
    card: str
    gpu: str
    target: str
    sms: int
    driver: str
    compiler: str
    method: str
    clock_mhz: int
    bandwidth_gbs: int
    sms_cap: int | None

    def __str__(self) -> str:
        sms = f"{self.sms_cap} of {self.sms}" if self.sms_cap else self.sms
        return (
            f"{self.card} ({self.target}, {sms} SMs, up to {self.clock_mhz} MHz, {self.bandwidth_gbs} GB/s), "
            f"CUDA driver {self.driver}, {self.compiler}, method {self.method}"
        )


@dataclass(frozen=True)
class Measurement:
    kernel: str
    problem: Problem
    config: str | None  # the variant and its params
    source: str | None  # how lookup chose it
    us: float | None
    noise: float
    default_us: float | None
    no_pdl_us: float | None
    flops: float | None
    bytes: float | None
    peers: Mapping[str, float]
    recorded: frozenset[str]  # the peers whose times come from another run
    trouble: str | None  # why it has no time
    peer_errors: Mapping[str, str]

    @property
    def key(self) -> tuple[str, frozenset[tuple[str, int | str]]]:
        return self.kernel, frozenset(self.problem.items())

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def best_peer_us(self) -> float | None:
        return min(self.peers.values(), default=None)

    def peer_label(self, name: str) -> str:
        return f"{name} (recorded)" if name in self.recorded else name

    def __str__(self) -> str:
        return f"{self.kernel} {describe(self.problem)}"


@dataclass(frozen=True)
class Run:
    file: str
    machine: Machine
    rows: Sequence[Measurement]


def load_run(path: Path) -> Run:
    return read_run(read_json(path))


def read_run(document: DocValue) -> Run:
    if not isinstance(document.value, dict) or not {"machine", "rows"} <= document.value.keys():
        raise document.error("not the output of `kernelctl bench --json`")
    document.check_format(FORMAT)
    fields = _given(document)
    rows: dict[object, Measurement] = {}
    for item in fields["rows"].elements():
        row = _measurement(item)
        if rows.setdefault(row.key, row) is not row:
            raise item.error(f"a second row for {row}")
    if not rows:
        raise fields["rows"].error("there are no results")
    return Run(document.file, read_machine(fields["machine"]), list(rows.values()))


def read_machine(item: DocValue) -> Machine:
    fields = _given(item)
    card, gpu, target, driver, compiler, method = (
        fields[key].text() for key in ("card", "gpu", "target", "driver", "compiler", "method")
    )
    clock, bandwidth = fields["clock_mhz"].integer(1), fields["bandwidth_gbs"].integer()
    cap = fields["sms_cap"].integer(1) if "sms_cap" in fields else None
    return Machine(card, gpu, target, fields["sms"].integer(1), driver, compiler, method, clock, bandwidth, cap)


def mean_speed_up(pairs: Sequence[tuple[float | None, float | None]]) -> float | None:
    """The geometric mean of their time over ours, where there are both."""
    ratios = [theirs / ours for theirs, ours in pairs if theirs and ours]
    return statistics.geometric_mean(ratios) if ratios else None


def _given(item: DocValue) -> DocMapping:
    """Null is the same as absent, and keys that a report has no use for are let be."""
    fields = DocMapping(item)
    fields.update({key: item.child(key, value) for key, value in item.pairs().items() if value is not None})
    return fields


def _amount(item: DocValue) -> float:
    if type(item.value) not in (int, float) or not _LEAST <= item.value <= _MOST:
        raise item.expected("a positive number")
    return float(item.value)


def _measurement(item: DocValue) -> Measurement:
    fields = _given(item)
    if "us" not in item.pairs():
        raise item.error("missing key 'us'")

    def time(key: str) -> float | None:
        return _amount(fields[key]) if key in fields else None

    def count(key: str) -> float | None:
        return None if fields[key].value == 0 else time(key)

    def text(key: str) -> str | None:
        return fields[key].text() if key in fields else None

    live, recorded = ({k: _amount(v) for k, v in _given(fields[key]).items()} for key in ("peers", "recorded_peers"))
    problem = {k: v.text() if isinstance(v.value, str) else v.integer() for k, v in fields["problem"].named().items()}
    return Measurement(
        kernel=fields["kernel"].text(),
        problem=problem,
        config=text("variant") and f"{text('variant')} {describe(fields['config'].pairs())}".strip(),
        source=text("source"),
        us=time("us"),
        noise=count("noise") or 0,
        default_us=time("default_us"),
        no_pdl_us=time("no_pdl_us"),
        flops=count("flops"),
        bytes=count("bytes"),
        peers=recorded | live,
        recorded=frozenset(recorded.keys() - live.keys()),
        trouble=text("error") or text("skipped"),
        peer_errors={name: str(error.value) for name, error in _given(fields["peer_errors"]).items()},
    )
