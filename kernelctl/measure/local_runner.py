"""This module measures on one of this machine's GPUs, through a worker process that is replaced after a crash."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from kernelctl.device.context import DeviceInfo
from kernelctl.device.failures import FailureKind, classify
from kernelctl.errors import DriverError, InputError, MachineError, during
from kernelctl.measure.case_data import CaseArrays, arrays_for
from kernelctl.measure.devices import DeviceCounter, open_gpu_worker
from kernelctl.measure.gpu_lock import gpu_lock
from kernelctl.measure.interference import InterferenceMonitor
from kernelctl.measure.results import Cause, Fault, GpuState, Result, Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig, ConfigOrPeer, Precompiled
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.measure.worker.timer import SamplingPlan
from kernelctl.spec.manifest.model import Hook
from kernelctl.spec.problem import Case
from kernelctl.worker import Worker, WorkerDied, WorkerTimeout

DEADLINE = 10.0  # seconds for one config to be checked and timed
_DECLINES = re.compile(r"\b(ValueError|NotImplementedError|ModuleNotFoundError): ")  # a peer's, which harm no context
SET_UP_DEADLINE = 1800.0  # for inputs and a reference, or for a peer to import and compile
UNEVEN = 1.15  # samples that differ by more than this may have been interrupted
MAX_KILLS = 4  # of the worker, from outside, during one measurement

_CAUSES: dict[FailureKind, Cause] = {
    "out_of_memory": "environment",
    "unavailable": "environment",
    "launch_refused": "launch_error",
    "crash": "crash",
}

Key = TypeVar("Key", bound=Hashable)
Method = TypeVar("Method", bound=Callable[..., Any])


class DeviceLost(MachineError):
    """A GPU, or the machine that has it, is gone."""


def orders(keys: list[Key], rounds: int) -> Iterator[list[Key]]:
    """Yield the order of each round: forwards, then backwards so that a drift cancels, then from one place on."""
    for index in range(rounds if keys else 0):
        first = index // 2 % len(keys)
        yield (keys[first:] + keys[:first])[:: -1 if index % 2 else 1]


def _restarts_if_worker_dies(method: Method) -> Method:
    """Make a runner's method start again, in a new worker, if its worker process dies.

    A kill from outside is never a config's fault. A crash signal can be sent from outside too, so only a second crash
    is blamed on the config that was running.
    """

    @wraps(method)
    def restarting(runner: "LocalRunner", *args: object, **keywords: object) -> Any:
        kills, runner._has_crashed = 0, False
        while True:
            try:
                return method(runner, *args, **keywords)
            except WorkerDied as error:
                if not error.is_external:
                    if runner._has_crashed:
                        raise
                    runner._has_crashed = True
                elif (kills := kills + 1) == MAX_KILLS:
                    raise MachineError(
                        f"{runner.name}: {error} {kills} times in a row, killed from outside or for lack of memory; "
                        "run the command again once that has stopped"
                    ) from None

    return cast("Method", restarting)


class LocalRunner:
    """A `LocalRunner` verifies and times configs on one GPU, each under a deadline.

    The work is done by a `GpuWorker` in a child process, so a config that crashes or hangs gives a `Fault`.
    """

    def __init__(
        self,
        deadline: float = DEADLINE,
        on_wait: Callable[[], None] = lambda: None,
        benchmark: bool = False,
        device: int = 0,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        """Open the GPU, or raise MachineError. `on_wait` is called when another run has to be waited for."""
        self.name, self.deadline, self._on_wait = f"GPU {device}", deadline, on_wait
        self._worker = Worker(open_gpu_worker, device, benchmark)
        self._monitor = InterferenceMonitor(self._read_gpu_state, warn)
        self.log = self._monitor.log
        self.precompiled: Precompiled = {}
        self.sent_arrays: CaseArrays | None = None  # of a case whose caller is on another machine
        self._held = ExitStack()
        self._has_lock = self._is_closed = self._has_crashed = False
        self._loaded: Case | None = None
        self._can_time = False  # whether that case was loaded with rotating buffers
        self.card = self._open()

    @staticmethod
    def count() -> int:
        """Return how many GPUs this machine has."""
        worker = Worker(DeviceCounter)
        try:
            return int(worker.call("count", deadline=SET_UP_DEADLINE))
        finally:
            worker.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the worker, and leave the GPU to other runs."""
        self._is_closed = True
        self._worker.stop()
        self._held.close()

    def claim(self, on_wait: Callable[[], None] | None = None) -> None:
        """Wait until no other run has the GPU, and keep it. The first measurement does this too."""
        if not self._has_lock:
            self._held.enter_context(gpu_lock(self.card.uuid, on_wait or self._on_wait))
            self._has_lock = True

    def try_claim(self) -> bool:
        """Claim the GPU if that needs no waiting, and return whether this runner has it."""

        def give_up() -> None:
            raise BlockingIOError

        with suppress(BlockingIOError):
            self.claim(give_up)
        return self._has_lock

    def check(self, case: Case, compiled: Sequence[CompiledConfig]) -> list[Fault | None]:
        """Verify each config's outputs without timing it, and return its fault, or None if it passes."""
        return [self._check_one(case, config) for config in compiled]

    @_restarts_if_worker_dies
    def compare_rows(
        self, case: Case, compiled: CompiledConfig, smaller_case: Case, smaller_compiled: CompiledConfig
    ) -> Fault | None:
        """Return a fault unless the rows of the smaller batch have the same bits as the first rows of the larger."""
        for draw in range(self._set_up("load_rows", case, smaller_case, self._arrays(case).inputs)):
            if fault := self._call("compare_rows", compiled, smaller_compiled, draw):
                return cast("Fault", fault)
        return None

    @_restarts_if_worker_dies
    def screen(self, case: Case, compiled: CompiledConfig, cutoff: float, dump: Path | None = None) -> Result:
        """Verify a config and time it briefly. A wrong one's tensors are saved to `dump`, if that is given."""
        self._load(case)
        self._monitor.start()
        while isinstance(result := self._call("screen", compiled, cutoff, dump), Timing):
            if self._monitor.accepts(_is_uneven(result)):
                return replace(result, disturbed=self._monitor.disturbed)
        return cast("Fault", result)

    def compare(
        self, case: Case, configs_or_peers: Mapping[Key, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[Key, Result]:
        """Time configs and peers in turn, round after round, so that a drift of the GPU touches all alike.

        Each is verified before and after. One that fails is left out, and the comparison starts again without it.
        """
        faults: dict[Key, Fault] = {}
        while True:
            left = {key: config_or_peer for key, config_or_peer in configs_or_peers.items() if key not in faults}
            results = self._compare_until_fault(case, left, rounds, sampling)
            if results.keys() == left.keys():
                return {key: faults.get(key) or results[key] for key in configs_or_peers}
            faults |= {key: result for key, result in results.items() if isinstance(result, Fault)}

    @_restarts_if_worker_dies
    def takes_pdl(self, peer: Hook) -> bool:
        """Return whether a peer can turn dependent launch on and off. If it does not load, `compare` says why."""
        with suppress(InputError):
            return self._call("takes_pdl", peer, deadline=SET_UP_DEADLINE) is True
        return False

    @_restarts_if_worker_dies
    def _open(self) -> DeviceInfo:
        return cast("DeviceInfo", self._worker.call("card", deadline=SET_UP_DEADLINE))

    @_restarts_if_worker_dies
    def _check_one(self, case: Case, compiled: CompiledConfig) -> Fault | None:
        self._load(case, for_timing=False)
        return cast("Fault | None", self._call("check", compiled))

    @_restarts_if_worker_dies
    def _compare_until_fault(
        self, case: Case, configs_or_peers: Mapping[Key, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[Key, Result]:
        """Return the timings of all, or else only the first fault. A peer that declines to run stops no other."""
        self._load(case)
        if self._call("clear_comparison"):  # it fails only if an earlier config broke the CUDA context unnoticed
            self._load(case)
        numbers: dict[Key, int] = {}
        declined: dict[Key, Result] = {}
        for key, config_or_peer in configs_or_peers.items():
            if not isinstance(entered := self._enter(config_or_peer, sampling), Fault):
                numbers[key] = entered
            elif entered.cause == "environment" and _DECLINES.search(entered.detail):
                declined[key] = entered
            else:
                return {key: entered}
        timings: dict[Key, Timing] = {}
        for index, order in enumerate(orders(list(numbers), rounds)):
            self._monitor.start()
            while True:
                turns: dict[Key, Timing] = {}
                for key in order:
                    if isinstance(turn := self._call("take_turn", numbers[key], sampling), Fault):
                        return {key: turn}
                    turns[key] = turn
                if self._monitor.accepts(index == rounds - 1 or any(map(_is_uneven, turns.values()))):
                    break
            for key, turn in turns.items():
                marked = replace(turn, disturbed=self._monitor.disturbed)
                timings[key] = timings[key].then(marked) if key in timings else marked
        for key, number in numbers.items():
            if fault := self._call("recheck", number):
                return {key: fault}
        return declined | timings

    def _enter(self, config_or_peer: ConfigOrPeer, sampling: SamplingPlan) -> int | Fault:
        """Add a config or a peer to the worker's comparison, and return its number there."""
        if isinstance(config_or_peer, CompiledConfig):
            return cast("int | Fault", self._call("enter", config_or_peer, sampling))
        try:
            return cast("int | Fault", self._call("enter", config_or_peer, sampling, deadline=SET_UP_DEADLINE))
        except (InputError, RuntimeError) as error:
            # A peer that is not installed, say. Results get committed, so they name no folder of this machine.
            # A hook's error begins with its cause, and the worker's traceback ends with it.
            cause = str(error).splitlines()[0 if isinstance(error, InputError) else -1]
            return Fault("environment", cause.replace(f"{config_or_peer.file.parent}/", ""))

    def _read_gpu_state(self) -> GpuState:
        try:
            return cast("GpuState", self._worker.call("gpu_state", deadline=DEADLINE))
        except (DriverError, WorkerTimeout) as error:
            self._worker.stop()
            raise WorkerDied(f"the control measurement failed: {error}") from None

    def _load(self, case: Case, for_timing: bool = True) -> None:
        """Have the worker make the case's inputs and reference, unless it already holds them."""
        if not (self._loaded is case and self._worker.running and (self._can_time or not for_timing)):
            self._set_up("load", case, self.precompiled, for_timing, self._arrays(case))
            self._loaded, self._can_time = case, for_timing

    def _arrays(self, case: Case) -> CaseArrays:
        return self.sent_arrays or arrays_for(case)

    def _set_up(self, method: str, case: Case, *args: object) -> Any:
        """Call a method that replaces the worker's case. No config runs in it, so a failure is an error."""
        if self._is_closed:
            raise DeviceLost("it was closed")
        self.claim()
        self._loaded = None
        try:
            self._worker.call("card", deadline=SET_UP_DEADLINE)
        except (MachineError, DriverError) as error:
            raise DeviceLost(str(error)) from None
        try:
            return self._worker.call(method, case, *args, deadline=SET_UP_DEADLINE)
        except DriverError as error:
            self._worker.stop()
            if classify(error) == "out_of_memory":
                raise ProblemTooLarge("the card ran out of memory") from None
            raise during(f"making the inputs and reference of {case}", error) from None

    def _call(self, method: str, *args: object, deadline: float | None = None) -> Any:
        """Call a method that runs a config, and return its result, or the fault if it wrecks the worker."""
        if self._is_closed:
            raise DeviceLost("it was closed")
        try:
            result = self._worker.call(method, *args, deadline=deadline or self.deadline)
        except WorkerTimeout as error:
            return Fault("timeout", str(error))
        except WorkerDied as error:
            if error.is_external or not self._has_crashed:
                raise
            return Fault("crash", str(error))
        except DriverError as error:
            self._worker.stop()  # most errors leave the context unusable
            return Fault(_CAUSES[classify(error)], str(error))
        if isinstance(result, Fault) and result.cause in ("write_before", "write_after"):
            self._loaded = None  # it may have written beyond the guard bands too
        return result


def _is_uneven(timing: Timing) -> bool:
    return max(timing.samples) > UNEVEN * min(timing.samples)
