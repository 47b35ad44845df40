"""This module reads and checks the JSON that `bench --json` printed."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelctl.bench.results import FORMAT
from kernelctl.spec.document import DocMapping, DocValue
from kernelctl.spec.json_text import read_json
from kernelctl.spec.manifest.model import Problem, describe

_MIN_NUMBER, _MAX_NUMBER = 1e-6, 1e24  # bounds on times and counts, which keep every ratio of two finite


@dataclass(frozen=True)
class Machine:
    """This is the GPU, the driver, the compiler and the timing method of a run."""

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
    """This is one row of a run: the times of the chosen config, the default and the peers on one problem."""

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
    floor_us: float | None  # the least time that the datasheet allows for them
    peers: Mapping[str, float]
    recorded: frozenset[str]  # the peers whose times come from another run
    recorded_us: Mapping[str, float]  # every recorded time, even of a peer that was also timed in this run
    turns: int | None
    disturbed: str | None  # why the GPU may have been busy or throttled
    why_not_timed: str | None
    peer_errors: Mapping[str, str]
    in_model_us: float | None  # the times above are chained
    in_model_noise: float
    peers_in_model: Mapping[str, float]

    @property
    def key(self) -> tuple[str, frozenset[tuple[str, int | str]]]:
        """Return what identifies the same case in another run."""
        return self.kernel, frozenset(self.problem.items())

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def best_peer_us(self) -> float | None:
        return min(self.peers.values(), default=None)

    @property
    def best_peer_in_model_us(self) -> float | None:
        return min(self.peers_in_model.values(), default=None)

    def peer_label(self, name: str) -> str:
        """Return the peer's name, with a mark if its time is a recorded one."""
        return f"{name} (recorded)" if name in self.recorded else name

    def __str__(self) -> str:
        return f"{self.kernel} {describe(self.problem)}"


@dataclass(frozen=True)
class Run:
    """This is one run of `bench`: the machine, and a row for each problem."""

    file: str
    machine: Machine
    rows: Sequence[Measurement]


def load_run(path: Path) -> Run:
    """Return the run that a file holds."""
    return read_run(read_json(path))


def read_run(document: DocValue) -> Run:
    """Return the run that a parsed document holds, or raise InputError with the place of its first mistake."""
    if not isinstance(document.value, dict) or not {"machine", "rows"} <= document.value.keys():
        raise document.error("not the output of `kernelctl bench --json`")
    document.check_format(FORMAT)
    fields = _non_null_fields(document)
    rows: dict[object, Measurement] = {}
    for item in fields["rows"].elements():
        row = _read_measurement(item)
        if rows.setdefault(row.key, row) is not row:
            raise item.error(f"a second row for {row}")
    if not rows:
        raise fields["rows"].error("there are no results")
    return Run(document.file, read_machine(fields["machine"]), list(rows.values()))


def read_machine(item: DocValue) -> Machine:
    fields = _non_null_fields(item)
    card, gpu, target, driver, compiler, method = (
        fields[key].text() for key in ("card", "gpu", "target", "driver", "compiler", "method")
    )
    clock, bandwidth = fields["clock_mhz"].integer(1), fields["bandwidth_gbs"].integer()
    cap = fields["sms_cap"].integer(1) if "sms_cap" in fields else None
    return Machine(card, gpu, target, fields["sms"].integer(1), driver, compiler, method, clock, bandwidth, cap)


def mean_speed_up(pairs: Sequence[tuple[float | None, float | None]]) -> float | None:
    """Return the geometric mean of the first time over the second, for the pairs that have both."""
    ratios = [theirs / ours for theirs, ours in pairs if theirs and ours]
    return statistics.geometric_mean(ratios) if ratios else None


def in_model_score(rows: Sequence[Measurement]) -> float | None:
    """Return the geometric mean of the best peer's in-model time over ours."""
    return mean_speed_up([(row.best_peer_in_model_us, row.in_model_us) for row in rows])


def live_over_recorded(rows: Sequence[Measurement]) -> dict[str, float]:
    """Return the geometric mean of each peer's time in this run over its recorded time, where it has both."""
    means = {
        name: mean_speed_up(
            [(row.peers.get(name), row.recorded_us.get(name)) for row in rows if name not in row.recorded]
        )
        for name in sorted({name for row in rows for name in row.recorded_us})
    }
    return {name: mean for name, mean in means.items() if mean}


def _non_null_fields(item: DocValue) -> DocMapping:
    """Return a mapping's fields without those that are null. Unknown keys are allowed."""
    fields = DocMapping(item)
    fields.update({key: item.child(key, value) for key, value in item.pairs().items() if value is not None})
    return fields


def _positive_number(item: DocValue) -> float:
    if type(item.value) not in (int, float) or not _MIN_NUMBER <= item.value <= _MAX_NUMBER:
        raise item.expected("a positive number")
    return float(item.value)


def _read_measurement(item: DocValue) -> Measurement:
    fields = _non_null_fields(item)
    if "us" not in item.pairs():
        raise item.error("missing key 'us'")

    def time(key: str) -> float | None:
        return _positive_number(fields[key]) if key in fields else None

    def count(key: str) -> float | None:
        return None if fields[key].value == 0 else time(key)

    def text(key: str) -> str | None:
        return fields[key].text() if key in fields else None

    live, recorded, in_model = (
        {k: _positive_number(v) for k, v in _non_null_fields(fields[key]).items()}
        for key in ("peers", "recorded_peers", "peers_in_model")
    )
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
        floor_us=time("floor_us"),
        peers=recorded | live,
        recorded=frozenset(recorded.keys() - live.keys()),
        recorded_us=recorded,
        turns=fields["turns"].integer() if "turns" in fields else None,
        disturbed=text("disturbed"),
        why_not_timed=text("error") or text("skipped"),
        peer_errors={name: str(error.value) for name, error in _non_null_fields(fields["peer_errors"]).items()},
        in_model_us=time("in_model_us"),
        in_model_noise=count("in_model_noise") or 0,
        peers_in_model=in_model,
    )
