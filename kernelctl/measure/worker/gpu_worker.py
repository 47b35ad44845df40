"""This module is the entry to a GPU's worker process, where configs are verified and timed."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.request import RequestBuilder
from kernelctl.device.commands import copy_bytes, enqueue
from kernelctl.device.context import DeviceInfo
from kernelctl.device.host_arrays import Array
from kernelctl.device.nvml import NvmlReader
from kernelctl.device.streams import synchronize
from kernelctl.measure.case_data import NO_ARRAYS, CaseArrays
from kernelctl.measure.results import Fault, GpuState, Result, Timing
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.inputs import fill_inputs, other_draws
from kernelctl.measure.worker.reference import ReferenceOutputs, expected_layout, trial_scalars
from kernelctl.measure.worker.rotating_buffers import MIN_LAUNCHES, RotatingBuffers
from kernelctl.measure.worker.row_comparison import RowComparison
from kernelctl.measure.worker.timer import (
    FIRST_LOOK,
    REST_OF_BYTES,
    SECOND_LOOK,
    GraphTimer,
    SamplingPlan,
    TimedGraph,
    floor_us,
    implausible,
)
from kernelctl.measure.worker.verify import GuardedWorkspace, OutputChecker
from kernelctl.runtime.array import DeviceArray
from kernelctl.runtime.executable import Executable
from kernelctl.runtime.interop import READERS
from kernelctl.runtime.signature import actual_layout
from kernelctl.spec.expr.tree import round_up
from kernelctl.spec.manifest.hooks import asked_for, call_hook, constants, scope_of
from kernelctl.spec.manifest.model import Hook, Variant
from kernelctl.spec.plan import CompileUnit, Plan
from kernelctl.spec.problem import Case

PEER_SLACK = 8  # libraries round partial sums to the output's type, which a kernel's own tolerance need not allow


@dataclass(frozen=True)
class CompiledConfig:
    """A `CompiledConfig` is all that a worker needs to launch a config: its plan and its cubins."""

    plan: Plan
    cubins: Sequence[Cubin]
    pdl: bool = True


@dataclass(frozen=True)
class PeerWithoutPdl(Hook):
    """This is a peer whose function is passed `pdl=False`. Any other peer that takes `pdl` is passed True."""


ConfigOrPeer = CompiledConfig | Hook  # a hook is a peer
Precompiled = Mapping[CompileUnit, Cubin | CompileFailure]  # a reference whose sources are on another machine


@dataclass
class _BoundCalls:
    """A `_BoundCalls` holds a config's or a peer's calls, with the addresses of their tensors filled in."""

    calls: list[Callable[[], object]]  # one for each set of the rotating buffers, or for each draw of the inputs
    residency: Timing  # with no samples yet
    workspace: GuardedWorkspace | None = None
    is_peer: bool = False


class GpuWorker:
    """A `GpuWorker` holds one case on the GPU at a time, and verifies and times configs on it.

    `load` comes first. A comparison is `enter` for each config or peer, then rounds of `take_turn`, then `recheck`.
    """

    def __init__(self, benchmark: bool = False) -> None:
        self._harness, self._benchmark = Harness(), benchmark
        self._timer: GraphTimer | None = None
        self._nvml = NvmlReader(self._harness.card.uuid)
        self._owned = ExitStack()  # all that belongs to the case
        self._comparison = ExitStack()  # all that belongs to the configs and peers that were entered
        self._peer_calls: dict[Hook, _BoundCalls] = {}  # kept for the case, since a peer may repack its weights
        self._entered: list[tuple[_BoundCalls, TimedGraph]] = []

    def card(self) -> DeviceInfo:
        """Return the description of the GPU."""
        return self._harness.card

    def load(
        self,
        case: Case,
        precompiled: Precompiled | None = None,
        for_timing: bool = True,
        arrays: CaseArrays = NO_ARRAYS,
    ) -> None:
        """Make the case's inputs, and work out what the outputs should be. Without `for_timing`, only `check` works."""
        self._unload()
        harness = self._harness
        self._case, self._precompiled = case, precompiled or {}
        if for_timing:
            self._timer = self._timer or GraphTimer(harness)
            self._floor = floor_us(case, harness.card)
            self._heat_us = floor_us(case, harness.card, of_bytes=REST_OF_BYTES)
        self._best_us: float | None = None  # the best time so far, which says how many launches a graph needs
        reference_bytes = sum(expected_layout(case, name).nbytes for name in case.outputs)
        self._buffers = RotatingBuffers(harness, case, reference_bytes, for_timing)
        self._owned.callback(self._buffers.free)
        fill_inputs(harness, case, self._buffers.pristine, self._benchmark, arrays.inputs)
        self._call_addresses = self._addresses_of_calls(arrays) if for_timing else [self._buffers.addresses(0)]
        self._checker = self._checker_for(arrays.expected)
        self._peer_checker: OutputChecker | None = None
        self._checker.poison_outputs()
        self._buffers.restore_all()
        synchronize(harness.stream)

    def load_rows(self, case: Case, smaller_case: Case, inputs: Mapping[str, Array]) -> int:
        """Make the inputs for `compare_rows`, and return how many draws of them it should be called for."""
        self._unload()
        self._case = case
        self._rows = RowComparison(self._harness, case, smaller_case, self._owned, inputs)
        return self._rows.draws

    def compare_rows(self, compiled: CompiledConfig, smaller_compiled: CompiledConfig, draw: int) -> Fault | None:
        """Return a fault unless the two configs give the same bits for the rows that their cases share."""
        with ExitStack() as owned:

            def launch(config: CompiledConfig, addresses: Mapping[str, int]) -> None:
                self._bind(config, owned, [dict(addresses)]).calls[0]()

            return self._rows.compare(partial(launch, compiled), partial(launch, smaller_compiled), draw)

    def check(self, compiled: CompiledConfig) -> Fault | None:
        """Verify a config without timing it, and return its fault, if it has one."""
        with ExitStack() as owned:
            return self._verify(self._bind(compiled, owned, self._call_addresses[:1]))

    def screen(self, compiled: CompiledConfig, cutoff: float, dump: Path | None) -> Result:
        """Verify a config, then time it briefly: two samples, and three more only if one is under `cutoff`."""
        with ExitStack() as owned:
            bound = self._bind(compiled, owned, self._call_addresses)
            if fault := self._verify(bound):
                if dump:
                    self._checker.dump(dump)
                return replace(fault, detail=f"{fault.detail}; see {dump}") if dump else fault
            timed = self._capture(bound, owned, FIRST_LOOK)
            samples = self._sample(timed, FIRST_LOOK)
            if min(samples) < cutoff:
                samples += self._sample(timed, SECOND_LOOK)
            if not implausible(samples, self._floor):
                self._best_us = min(self._best_us or math.inf, *samples)
            # A workspace carries state from launch to launch, so what was right the first time need not stay right.
            fault = self._verify(bound) if bound.workspace else None
            return fault or implausible(samples, self._floor) or replace(bound.residency, samples=tuple(samples))

    def enter(self, config_or_peer: ConfigOrPeer, sampling: SamplingPlan) -> int | Fault:
        """Verify a config or a peer, add it to the comparison, and return its number there."""
        bound = self._peer_calls.get(config_or_peer) if isinstance(config_or_peer, Hook) else None
        bound = bound or self._bind(config_or_peer, self._comparison, self._call_addresses)
        if isinstance(config_or_peer, Hook):
            self._peer_calls[config_or_peer] = bound
        if fault := self._verify(bound):
            return fault
        self._entered.append((bound, self._capture(bound, self._comparison, sampling)))
        return len(self._entered) - 1

    def take_turn(self, number: int, sampling: SamplingPlan) -> Result:
        """Time one turn of a config or a peer that was entered."""
        bound, timed = self._entered[number]
        samples = self._sample(timed, sampling)
        return implausible(samples, self._floor) or replace(bound.residency, samples=tuple(samples))

    def takes_pdl(self, peer: Hook) -> bool:
        """Return whether a peer's function has a `pdl` parameter, which turns its dependent launch on and off."""
        return bool(asked_for(peer, {"pdl": True}))

    def recheck(self, number: int) -> Fault | None:
        """Verify a config or a peer that was entered once more, now that it has run many times."""
        return self._verify(self._entered[number][0])

    def gpu_state(self) -> GpuState:
        """Run the control measurement, and ask NVML about other processes and throttling."""
        assert self._timer
        return GpuState(self._timer.control(), self._nvml.other_processes(), self._nvml.throttles())

    def clear_comparison(self) -> None:
        """Free all that was entered."""
        self._entered.clear()
        self._comparison.close()

    def _unload(self) -> None:
        self.clear_comparison()
        self._peer_calls.clear()
        self._owned.close()
        if torch := sys.modules.get("torch"):  # it keeps what peers have freed, which the next problem may need
            torch.cuda.empty_cache()

    def _addresses_of_calls(self, arrays: CaseArrays) -> list[dict[str, int]]:
        """Return the tensors of each call in a graph: a set of buffers, and its own draw if the inputs have draws."""
        buffers = self._buffers
        count = round_up(MIN_LAUNCHES, buffers.sets)
        draws = [] if arrays.inputs else other_draws(self._case, count, self._benchmark, self._owned)
        if not draws:
            return [buffers.addresses(index) for index in range(buffers.sets)]
        return [buffers.addresses(index % buffers.sets) | own for index, own in enumerate([{}, *draws])]

    def _checker_for(self, reference: Hook | Variant | Mapping[str, Array]) -> OutputChecker:
        """Return a checker that goes by the manifest's own reference, unless another or its results are given."""
        reference_outputs = ReferenceOutputs(self._harness, self._case, self._build)
        self._owned.callback(reference_outputs.free)
        reference_outputs.compute(self._buffers.pristine, reference)
        checker = OutputChecker(self._harness, self._case, self._buffers, reference_outputs)
        self._owned.callback(checker.free)
        return checker

    def _build(self, unit: CompileUnit) -> Cubin | CompileFailure:
        return self._precompiled.get(unit) or RequestBuilder().build(unit)

    def _verify(self, bound: _BoundCalls) -> Fault | None:
        launch = partial(self._run_first, bound)
        if bound.is_peer and (reference := self._case.manifest.peer_reference):
            self._peer_checker = self._peer_checker or self._checker_for(reference)
            return self._peer_checker.verify(launch)
        return self._checker.verify(launch, bound.workspace, PEER_SLACK if bound.is_peer else 1)

    def _run_first(self, bound: _BoundCalls) -> None:
        """Make the first call. If a peer returns its output, copy that to where the checker looks."""
        returned = bound.calls[0]()
        if returned is not None:
            name, stream = self._case.outputs[0], self._harness.stream
            layout = self._case.layouts[name]
            address, form, _ = READERS[type(returned)](returned, stream)
            actual_layout(self._case.manifest.tensors[name], layout, form, address)
            enqueue([copy_bytes(self._buffers.addresses(0)[name], address, layout.nbytes, stream)])
            synchronize(stream)

    def _sample(self, timed: TimedGraph, sampling: SamplingPlan) -> list[float]:
        """Return a graph's times per call, taken after a pause that lets the GPU cool.

        The pause grows with the kernel's least possible time, or with its best time if the manifest has no `work`.
        """
        assert self._timer
        return self._timer.sample(timed, sampling, self._heat_us or (self._best_us or 0) / 2)

    def _capture(self, bound: _BoundCalls, owned: ExitStack, sampling: SamplingPlan) -> TimedGraph:
        """Capture the calls in a graph. All the graphs of one comparison get the same number of launches."""
        if self._best_us is None and math.isfinite(sampling.replay_us):
            single = TimedGraph(self._harness.stream, bound.calls, 1)
            owned.callback(single.graph.destroy)
            self._best_us = max(1, min(self._sample(single, FIRST_LOOK)))
        assert self._timer
        calls = list(map(self._timer.after_spacer, bound.calls)) if sampling.in_model else bound.calls
        timed = TimedGraph(self._harness.stream, calls, sampling.launches(self._buffers.sets, self._best_us or 1))
        owned.callback(timed.graph.destroy)
        return timed

    def _bind(
        self, config_or_peer: ConfigOrPeer, owned: ExitStack, addresses_of_calls: Sequence[dict[str, int]]
    ) -> _BoundCalls:
        """Return a config's or a peer's call for each set of addresses. What that allocates is freed with `owned`."""
        harness, case = self._harness, self._case
        if isinstance(config_or_peer, Hook):
            return _BoundCalls(
                [self._peer_call(config_or_peer, addresses) for addresses in addresses_of_calls],
                Timing(()),
                is_peer=True,
            )
        plan = config_or_peer.plan
        executable = Executable(harness.context, plan, config_or_peer.cubins, config_or_peer.pdl)
        workspace = GuardedWorkspace(harness, plan) if plan.regions else None
        if workspace:
            owned.callback(workspace.free)
        bind = partial(executable.bind, scalars=trial_scalars(case), stream=harness.stream)
        calls = [
            partial(enqueue, bind(addresses, workspace=workspace.address if workspace else 0))
            for addresses in addresses_of_calls
        ]
        return _BoundCalls(list(calls), Timing((), *executable.residency()), workspace)

    def _peer_call(self, hook: Hook, addresses: dict[str, int]) -> Callable[[], object]:
        harness, case = self._harness, self._case
        tensors = {
            name: DeviceArray(harness.context, layout, harness.stream, addresses[name])
            for name, layout in case.layouts.items()
        }
        values = {**dict.fromkeys(case.manifest.tensors), **tensors, **case.problem, **trial_scalars(case)}
        values.setdefault("pdl", not isinstance(hook, PeerWithoutPdl))
        call: Callable[[], object] = call_hook(hook, constants({**values, "stream": harness.stream}))
        return scope_of(hook).entered()(call)  # as a decorator, for the imports that it makes when it is called
