"""What runs inside the GPU worker: one case at a time, and the contestants that are checked and timed on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kernelctl.compiler.cache import Failure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.job import Jobs
from kernelctl.device.commands import copy_bytes, enqueue
from kernelctl.device.context import Card
from kernelctl.device.monitor import Monitor
from kernelctl.device.streams import synchronize
from kernelctl.measure.expectation import Expectation, expected_layout, trial_scalars
from kernelctl.measure.harness import Harness
from kernelctl.measure.inputs import fill_inputs, other_draws
from kernelctl.measure.results import Conditions, Fault, Result, Timing
from kernelctl.measure.ring import Ring
from kernelctl.measure.timing import (
    FIRST_LOOK,
    MIN_LAUNCHES,
    SECOND_LOOK,
    Lap,
    Schedule,
    Stopwatch,
    floor_us,
    implausible,
)
from kernelctl.measure.verify import GuardedWorkspace, Verifier
from kernelctl.runtime.array import DeviceArray
from kernelctl.runtime.executable import Executable
from kernelctl.runtime.signature import actual_layout
from kernelctl.runtime.views import READERS
from kernelctl.spec.expr import round_up
from kernelctl.spec.hooks import call_hook, constants
from kernelctl.spec.manifest import Hook, Variant
from kernelctl.spec.plan import Plan, Unit
from kernelctl.spec.problem import Case

PEER_SLACK = 8  # libraries round partial sums to the output's type, which a kernel's own tolerance need not allow


@dataclass(frozen=True)
class Build:
    """A compiled config."""

    plan: Plan
    cubins: Sequence[Cubin]
    pdl: bool = True


Contestant = Build | Hook  # a hook is a peer
Precompiled = Mapping[Unit, Cubin | Failure]  # a reference whose sources are on another machine


@dataclass
class _Runner:
    calls: list[Callable[[], object]]  # for whole rounds of the ring
    facts: Timing
    workspace: GuardedWorkspace | None = None
    is_peer: bool = False


class Session:
    def __init__(self, benchmark: bool = False) -> None:
        self._harness, self._benchmark = Harness(), benchmark
        self._stopwatch: Stopwatch | None = None
        self._monitor = Monitor(self._harness.card.uuid)
        self._owned = ExitStack()  # all that belongs to the case
        self._heat = ExitStack()  # all that belongs to the contestants that were entered
        self._entered: list[tuple[_Runner, Lap]] = []

    def card(self) -> Card:
        return self._harness.card

    def load(self, case: Case, precompiled: Precompiled | None = None) -> None:
        """Make the case's inputs, and work out what the outputs should be."""
        self.clear_heat()
        self._owned.close()
        harness = self._harness
        self._stopwatch = self._stopwatch or Stopwatch(harness)
        self._case, self._floor = case, floor_us(case, harness)
        self._precompiled = precompiled or {}
        self._pace: float | None = None  # the best time so far, which says how many launches a graph needs
        self._ring = Ring(harness, case, sum(expected_layout(case, name).nbytes for name in case.outputs))
        self._owned.callback(self._ring.free)
        fill_inputs(harness, case, self._ring.pristine, self._benchmark)
        self._turns = self._addresses_of_turns()
        self._verifier = self._verifier_for()
        self._peer_verifier: Verifier | None = None
        self._verifier.poison_outputs()
        self._ring.restore_all()
        synchronize(harness.stream)

    def check(self, build: Build) -> Fault | None:
        """Verify, without timing."""
        with ExitStack() as owned:
            return self._verify(self._runner(build, owned, self._turns[:1]))

    def screen(self, build: Build, cutoff: float, dump: Path | None) -> Result:
        """Verify, then time briefly: two samples, and three more only if those are under `cutoff`."""
        with ExitStack() as owned:
            runner = self._runner(build, owned, self._turns)
            if fault := self._verify(runner):
                if dump:
                    self._verifier.dump(dump)
                return replace(fault, detail=f"{fault.detail}; see {dump}") if dump else fault
            lap = self._lap(runner, owned, FIRST_LOOK)
            samples = self._sample(lap, FIRST_LOOK)
            if min(samples) < cutoff:
                samples += self._sample(lap, SECOND_LOOK)
            if not implausible(samples, self._floor):
                self._pace = min(self._pace or math.inf, *samples)
            # A workspace carries state from launch to launch, so what was right the first time need not stay right.
            fault = self._verify(runner) if runner.workspace else None
            return fault or implausible(samples, self._floor) or replace(runner.facts, samples=tuple(samples))

    def enter(self, contestant: Contestant, schedule: Schedule) -> int | Fault:
        """Verify a contestant and keep it for `lap`. Returns its number."""
        runner = self._runner(contestant, self._heat, self._turns)
        if fault := self._verify(runner):
            return fault
        self._entered.append((runner, self._lap(runner, self._heat, schedule)))
        return len(self._entered) - 1

    def lap(self, number: int, schedule: Schedule) -> Result:
        """One turn of an entered contestant."""
        runner, lap = self._entered[number]
        samples = self._sample(lap, schedule)
        return implausible(samples, self._floor) or replace(runner.facts, samples=tuple(samples))

    def recheck(self, number: int) -> Fault | None:
        return self._verify(self._entered[number][0])

    def conditions(self) -> Conditions:
        assert self._stopwatch
        return Conditions(self._stopwatch.control(), self._monitor.other_processes(), self._monitor.throttles())

    def clear_heat(self) -> None:
        self._entered.clear()
        self._heat.close()

    def _addresses_of_turns(self) -> list[dict[str, int]]:
        """The tensors of each call of a graph: a set of the ring, and a draw of its own if the inputs have draws."""
        ring = self._ring
        count = round_up(MIN_LAUNCHES, ring.sets)
        draws = [] if self._benchmark else other_draws(self._case, count, self._owned)
        if not draws:
            return [ring.addresses(index) for index in range(ring.sets)]
        return [ring.addresses(index % ring.sets) | own for index, own in enumerate([{}, *draws])]

    def _verifier_for(self, reference: Hook | Variant | None = None) -> Verifier:
        """By the manifest's own reference, unless another is given."""
        expectation = Expectation(self._harness, self._case, self._build)
        self._owned.callback(expectation.free)
        expectation.compute(self._ring.pristine, reference)
        verifier = Verifier(self._harness, self._case, self._ring, expectation)
        self._owned.callback(verifier.free)
        return verifier

    def _build(self, unit: Unit) -> Cubin | Failure:
        return self._precompiled.get(unit) or Jobs().build(unit)

    def _verify(self, runner: _Runner) -> Fault | None:
        launch = partial(self._run_first, runner)
        if runner.is_peer and (reference := self._case.manifest.peer_reference):
            self._peer_verifier = self._peer_verifier or self._verifier_for(reference)
            return self._peer_verifier.verify(launch)
        return self._verifier.verify(launch, runner.workspace, PEER_SLACK if runner.is_peer else 1)

    def _run_first(self, runner: _Runner) -> None:
        """A peer that cannot write in place returns its output, which is copied there for the check only."""
        returned = runner.calls[0]()
        if returned is not None:
            name, stream = self._case.outputs[0], self._harness.stream
            layout = self._case.layouts[name]
            address, form, _ = READERS[type(returned)](returned, stream)
            actual_layout(self._case.manifest.tensors[name], layout, form, address)
            enqueue([copy_bytes(self._ring.addresses(0)[name], address, layout.nbytes, stream)])
            synchronize(stream)

    def _sample(self, lap: Lap, schedule: Schedule) -> list[float]:
        """Where the manifest states no `work`, the rest goes by the kernel's own time."""
        assert self._stopwatch
        return self._stopwatch.sample(lap, self._ring, schedule, self._floor or (self._pace or 0) / 2)

    def _lap(self, runner: _Runner, owned: ExitStack, schedule: Schedule) -> Lap:
        """All contestants of a heat get the same number of launches."""
        if self._pace is None and math.isfinite(schedule.replay_us):
            single = Lap(self._harness.stream, runner.calls, 1)
            owned.callback(single.graph.destroy)
            self._pace = max(1, min(self._sample(single, FIRST_LOOK)))
        lap = Lap(self._harness.stream, runner.calls, schedule.launches(self._ring.sets, self._pace or 1))
        owned.callback(lap.graph.destroy)
        return lap

    def _runner(self, contestant: Contestant, owned: ExitStack, turns: Sequence[dict[str, int]]) -> _Runner:
        harness, case = self._harness, self._case
        if isinstance(contestant, Hook):
            return _Runner([self._peer_call(contestant, addresses) for addresses in turns], Timing(()), is_peer=True)
        plan = contestant.plan
        executable = Executable(harness.context, plan, contestant.cubins, contestant.pdl)
        workspace = GuardedWorkspace(harness, plan) if plan.regions else None
        if workspace:
            owned.callback(workspace.free)
        bind = partial(executable.bind, scalars=trial_scalars(case), stream=harness.stream)
        calls = [
            partial(enqueue, bind(addresses, workspace=workspace.address if workspace else 0)) for addresses in turns
        ]
        return _Runner(list(calls), Timing((), *executable.residency()), workspace)

    def _peer_call(self, hook: Hook, addresses: dict[str, int]) -> Callable[[], object]:
        harness, case = self._harness, self._case
        tensors = {
            name: DeviceArray(harness.context, layout, harness.stream, addresses[name])
            for name, layout in case.layouts.items()
        }
        values = {**dict.fromkeys(case.manifest.tensors), **tensors, **case.problem, **trial_scalars(case)}
        call: Callable[[], object] = call_hook(hook, constants({**values, "stream": harness.stream}))
        return call
