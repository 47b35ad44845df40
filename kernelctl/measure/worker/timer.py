"""This module times calls with L2 cold, by replaying a CUDA graph of them between events."""

import ctypes
import itertools
import math
import signal
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from kernelctl.device import memory
from kernelctl.device.commands import enqueue
from kernelctl.device.context import DeviceInfo
from kernelctl.device.streams import Event, Graph, synchronize
from kernelctl.measure.results import Fault
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.rotating_buffers import COLD_BYTES, MIN_LAUNCHES
from kernelctl.spec.expr.tree import round_up
from kernelctl.spec.problem import Case
from kernelctl.spec.target import targets

REST = 0.15  # seconds; after it, every config and peer meets the power limit alike
REST_OF_BYTES = 0.2  # the share of a rest that moving bytes earns, which draws less power than flops
CONTROL_PARTS, CONTROL_SWEEPS = 8, 8
SPACER_LAUNCHES, SPACER_REPLAYS = 256, 3  # enough launches that the cost of starting their graph does not count
_GATE_PATIENCE_NS = 50_000_000
_ATTEMPTS_IF_SUSPENDED = 3


class SamplingPlan(NamedTuple):
    """A `SamplingPlan` says how one turn on the GPU is timed."""

    warm_ups: int
    replays: int
    rest_ratio: float  # the rest before it, as a multiple of the least time that its work can take, up to REST
    replay_us: float = math.inf  # a graph gets no more launches than fit this time
    in_model: bool = False  # a spacer kernel precedes each call, and its own time is subtracted

    def launches(self, sets: int, us: float) -> int:
        """Return how many calls of `us` microseconds a graph gets: whole rotations of the sets, or part of one."""
        wanted = max(int(min(self.replay_us / us, round_up(MIN_LAUNCHES, sets))), 1)
        return wanted - wanted % sets if wanted > sets else wanted


BENCHMARK = SamplingPlan(2, 9, 5)
IN_MODEL = BENCHMARK._replace(in_model=True)
BRIEF = SamplingPlan(1, 3, 5, 1500)  # for what is far too slow to matter to a benchmark's score
FINAL = SamplingPlan(2, 9, 3)  # the same, with shorter rests
# These plans only rank. They are cheap, and too short for the power limit to blur the ranking.
SEMIFINAL = SamplingPlan(1, 3, 1.5, 1500)
FIRST_LOOK = SamplingPlan(1, 2, 1, 600)
SECOND_LOOK = SamplingPlan(0, 3, 1, 600)


class TimedGraph:
    """A `TimedGraph` is a CUDA graph of `launches` calls, which use the sets of buffers in rotation."""

    def __init__(self, stream: int, calls: Sequence[Callable[[], object]], launches: int) -> None:
        self.launches = launches
        self.graph = Graph(stream, lambda: [call() for call in itertools.islice(itertools.cycle(calls), launches)])


class Suspensions:
    """This counts how often the process has been suspended and resumed, once `watch` has been called."""

    count = 0

    @classmethod
    def watch(cls) -> None:
        """Start to count pauses. This takes over SIGCONT, so only a worker process calls it."""
        signal.signal(signal.SIGCONT, lambda *_: setattr(cls, "count", cls.count + 1))
        signal.siginterrupt(signal.SIGCONT, False)


class GraphTimer:
    """A `GraphTimer` times replays of a CUDA graph between events, with L2 cold and no host delay included."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._events = [(Event(), Event()) for _ in range(BENCHMARK.warm_ups + BENCHMARK.replays)]
        self._opened = memory.host_word()
        self._opened.value = 0
        self._gate_ids = itertools.count(1)
        sweep_buffer = memory.allocate(COLD_BYTES)
        self._sweep = harness.command("sweep", sweep_buffer, COLD_BYTES // 16, sweep_buffer, threads=COLD_BYTES // 16)
        self._spacer = harness.command("spacer", sweep_buffer, threads=1)

    def sample(self, timed: TimedGraph, sampling: SamplingPlan, floor: float) -> list[float]:
        """Return the microseconds per call of each replay. L2 is swept before each.

        Samples during which the process was suspended may include the pause, so they are taken again.
        """
        stream = self._harness.stream
        events = self._events[: sampling.warm_ups + sampling.replays]
        for _ in range(_ATTEMPTS_IF_SUSPENDED):
            synchronize(stream)
            time.sleep(min(REST, sampling.rest_ratio * max(floor, 1) * 1e-6 * timed.launches * len(events)))
            suspensions = Suspensions.count
            with self._gated():
                for start, end in events:
                    enqueue([self._sweep])
                    start.record(stream)
                    timed.graph.launch(stream)
                    end.record(stream)
            if suspensions == Suspensions.count:
                break
        samples = [end.microseconds_since(start) / timed.launches for start, end in events[sampling.warm_ups :]]
        spacer_us = self._spacer_us() if sampling.in_model else 0
        return [sample - spacer_us for sample in samples]

    def after_spacer(self, call: Callable[[], object]) -> Callable[[], object]:
        """Return a call that launches the spacer first, so that it cannot overlap the call before it."""

        def spaced() -> object:
            enqueue([self._spacer])
            return call()

        return spaced

    @cached_property
    def _spacers(self) -> TimedGraph:
        return TimedGraph(self._harness.stream, [lambda: enqueue([self._spacer])], SPACER_LAUNCHES)

    def _spacer_us(self) -> float:
        """Return the time of one spacer alone. It is the least of a few replays, since a disturbance only adds."""
        stream, graph, events = self._harness.stream, self._spacers.graph, self._events[:SPACER_REPLAYS]
        with self._gated():
            for start, end in events:
                start.record(stream)
                graph.launch(stream)
                end.record(stream)
        return min(end.microseconds_since(start) for start, end in events) / SPACER_LAUNCHES

    def control(self) -> tuple[float, ...]:
        """Return the times of equal runs of L2 sweeps, which go at the speed of memory whatever the SMs' clock.

        Processes take turns on a GPU every 2 ms or so. Each run is shorter than that, and the whole is longer.
        """
        marks = [start for start, _ in self._events[: CONTROL_PARTS + 1]]
        with self._gated():
            enqueue([self._sweep] * 2)  # these write back what the last kernel left in L2
            marks[0].record(self._harness.stream)
            for mark in marks[1:]:
                enqueue([self._sweep] * CONTROL_SWEEPS)
                mark.record(self._harness.stream)
        return tuple(end.microseconds_since(start) for start, end in itertools.pairwise(marks))

    @contextmanager
    def _gated(self) -> Iterator[None]:
        """Hold the stream until the block has enqueued all its work, and then wait for that work."""
        gate_id = next(self._gate_ids)
        self._harness.run("gate", ctypes.addressof(self._opened), gate_id, _GATE_PATIENCE_NS, threads=1)
        try:
            yield
        finally:
            self._opened.value = gate_id
        synchronize(self._harness.stream)


def floor_us(case: Case, card: DeviceInfo, not_multiplied: Container[str] = (), of_bytes: float = 1) -> float:
    """Return the least time that the GPU's datasheet allows, by its bandwidth and its rate for the narrowest type.

    The types named in `not_multiplied` count only if there is no other. The time for the bytes is multiplied by
    `of_bytes`.
    """
    flops, nbytes = case.work()
    types = {layout.dtype for layout in case.layouts.values()}
    bits = 8 * min(each.size for each in [each for each in types if each.name not in not_multiplied] or types)
    per_clock = max(
        rate for width, rate in targets()[card.gpu.target].flops_per_clock.items() if int(width[4:]) >= bits
    )
    by_bytes = (nbytes or 0) / (card.bandwidth_gbs * 1e3) if card.bandwidth_gbs else 0
    return max(by_bytes * of_bytes, (flops or 0) / (per_clock * card.gpu.sms * card.clock_mhz))


def implausible(samples: Sequence[float], floor: float) -> Fault | None:
    """Return a fault if a sample is not a positive number, or is below the floor."""
    if bad := [sample for sample in samples if not 0 < sample < math.inf]:
        return Fault("impossible_time", f"the clock gave a time of {bad[0]} µs")
    if min(samples) < floor:
        return Fault(
            "impossible_time", f"{min(samples):.2f} µs beats the card's limit of {floor:.2f} µs for this `work`"
        )
    return None
