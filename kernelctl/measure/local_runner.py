"""The GPU as the rest of the tuner sees it: a worker under a deadline, which is replaced when a config wrecks it."""

import tempfile
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from kernelctl.device.context import DeviceInfo
from kernelctl.device.memory import OUT_OF_MEMORY
from kernelctl.errors import DriverError, InputError, MachineError, during
from kernelctl.files import locked
from kernelctl.measure.devices import DeviceCounter, open_gpu_worker
from kernelctl.measure.interference import InterferenceMonitor
from kernelctl.measure.results import Fault, GpuState, Result, Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig, ConfigOrPeer, Precompiled
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.measure.worker.timer import SamplingPlan
from kernelctl.spec.problem import Case
from kernelctl.worker import Worker, WorkerDied, WorkerTimeout

DEADLINE = 10.0  # seconds for one config to be checked and timed
SET_UP_DEADLINE = 1800.0  # for inputs and a reference, or for a peer to import and compile
UNEVEN = 1.15  # samples that differ by more than this may have been interrupted

_NOT_THE_CONFIG = {OUT_OF_MEMORY, "CUDA_ERROR_DEVICE_UNAVAILABLE", "CUDA_ERROR_ECC_UNCORRECTABLE"}
_REFUSED = {"CUDA_ERROR_INVALID_VALUE", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "CUDA_ERROR_INVALID_CLUSTER_SIZE"}

Key = TypeVar("Key", bound=Hashable)


class DeviceLost(MachineError):
    """A GPU, or the machine that has it, is gone."""


class _Failed(Exception):
    """Carries a fault past the sentry, since the worker may be gone after it."""


def orders(keys: list[Key], rounds: int) -> Iterator[list[Key]]:
    """Forwards and then backwards, so that a steady drift cancels, and each time from one place further on."""
    for index in range(rounds if keys else 0):
        first = index // 2 % len(keys)
        yield (keys[first:] + keys[:first])[:: -1 if index % 2 else 1]


class LocalRunner:
    def __init__(
        self,
        deadline: float = DEADLINE,
        on_wait: Callable[[], None] = lambda: None,
        benchmark: bool = False,
        device: int = 0,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        """Raises MachineError if there is no GPU. `on_wait` is called if another run has it."""
        self.name, self.deadline, self._on_wait = f"GPU {device}", deadline, on_wait
        self._worker = Worker(open_gpu_worker, device, benchmark)
        self._monitor = InterferenceMonitor(warn)
        self.log = self._monitor.log
        self.precompiled: Precompiled = {}
        self._held = ExitStack()
        self._has_lock = self._is_closed = False
        self._loaded: Case | None = None
        self._can_time = False  # whether that case was loaded with rotating buffers
        self.card: DeviceInfo = self._worker.call("card", deadline=SET_UP_DEADLINE)

    @staticmethod
    def count() -> int:
        """How many GPUs this machine has."""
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
        self._is_closed = True
        self._worker.stop()
        self._held.close()

    def claim(self, on_wait: Callable[[], None] | None = None) -> None:
        """Wait until no other run has the GPU, and keep it. The first measurement does this too."""
        if not self._has_lock:
            folder = Path(tempfile.gettempdir()) / f"kernelctl-gpu-{self.card.uuid}"
            self._held.enter_context(locked(folder, on_wait or self._on_wait))
            self._has_lock = True

    def try_claim(self) -> bool:
        def give_up() -> None:
            raise BlockingIOError

        with suppress(BlockingIOError):
            self.claim(give_up)
        return self._has_lock

    def check(self, case: Case, compiled: Sequence[CompiledConfig]) -> list[Fault | None]:
        """Verify each config's outputs without timing it, and return its fault, or None if it passes."""
        faults = []
        for config in compiled:
            self._load(case, for_timing=False)
            faults.append(self._call("check", config))
        return faults

    def compare_rows(
        self, case: Case, compiled: CompiledConfig, smaller_case: Case, smaller_compiled: CompiledConfig
    ) -> Fault | None:
        """Return a fault unless the rows of the smaller batch have the same bits as the first rows of the larger."""
        for draw in range(self._set_up("load_rows", case, smaller_case)):
            if fault := self._call("compare_rows", compiled, smaller_compiled, draw):
                return cast("Fault", fault)
        return None

    def screen(self, case: Case, build: CompiledConfig, cutoff: float, dump: Path | None = None) -> Result:
        return self._guarded(lambda: {0: self._try(case, "screen", build, cutoff, dump)})[0]

    def compare(
        self, case: Case, configs_or_peers: Mapping[Key, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[Key, Result]:
        """Time contestants in turn, round after round, so that a drift of the card touches all alike.

        Each is verified before and after. One that fails is left out, and the heat starts again without it.
        """
        faults: dict[Key, Fault] = {}
        while True:
            left = {key: config_or_peer for key, config_or_peer in configs_or_peers.items() if key not in faults}
            results = self._compare_once(case, left, rounds, sampling)
            failed = {key: result for key, result in results.items() if isinstance(result, Fault)}
            if not failed:
                return {key: faults.get(key) or results[key] for key in configs_or_peers}
            faults |= failed

    def _compare_once(
        self, case: Case, configs_or_peers: Mapping[Key, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[Key, Result]:
        """Every contestant's timing, or the first fault."""
        self._try(case, "clear_comparison")
        numbers: dict[Key, int] = {}
        for key, config_or_peer in configs_or_peers.items():
            deadline = None if isinstance(config_or_peer, CompiledConfig) else SET_UP_DEADLINE
            try:
                entered = self._try(case, "enter", config_or_peer, sampling, deadline=deadline)
            except (InputError, RuntimeError) as error:
                if isinstance(config_or_peer, CompiledConfig):
                    raise
                # A peer that is not installed, say. Results get committed, so they name no folder of this machine.
                entered = Fault(
                    "environment", str(error).splitlines()[-1].replace(f"{config_or_peer.file.parent}/", "")
                )
            if isinstance(entered, Fault):
                return {key: entered}
            numbers[key] = entered
        timings: dict[Key, Timing] = {}
        for index, order in enumerate(orders(list(numbers), rounds)):
            turns = partial(self._round, case, {key: numbers[key] for key in order}, sampling)
            for key, turn in self._guarded(turns, is_last=index == rounds - 1).items():
                if isinstance(turn, Fault):
                    return {key: turn}
                timings[key] = timings[key].then(turn) if key in timings else turn
        for key, number in numbers.items():
            if fault := self._try(case, "recheck", number):
                return {key: fault}
        return dict(timings)

    def _round(self, case: Case, numbers: Mapping[Key, int], sampling: SamplingPlan) -> dict[Key, Result]:
        """A turn for each, or the first fault."""
        turns: dict[Key, Result] = {}
        for key, number in numbers.items():
            turns[key] = self._try(case, "lap", number, sampling)
            if isinstance(turns[key], Fault):
                return {key: turns[key]}
        return turns

    def _guarded(self, measure: Callable[[], dict[Key, Result]], is_last: bool = False) -> dict[Key, Result]:
        """Measured again if the card was disturbed, or failing that, marked. A fault stands as it is."""

        def timed() -> dict[Key, Timing]:
            results = measure()
            if any(isinstance(result, Fault) for result in results.values()):
                raise _Failed(results)
            return cast("dict[Key, Timing]", results)

        def is_suspect(timings: dict[Key, Timing]) -> bool:
            return is_last or any(max(each.samples) > UNEVEN * min(each.samples) for each in timings.values())

        try:
            timings, trouble = self._monitor.guard(timed, self._conditions, is_suspect)
        except _Failed as failed:
            return dict(failed.args[0])
        return {key: replace(timing, disturbed=trouble) for key, timing in timings.items()}

    def _conditions(self) -> GpuState:
        try:
            return cast("GpuState", self._worker.call("conditions", deadline=DEADLINE))
        except (DriverError, WorkerTimeout) as error:
            self._worker.stop()
            raise WorkerDied(f"the control measurement failed: {error}") from None

    def _load(self, case: Case, for_timing: bool = True) -> None:
        """Have the worker make the case's inputs and reference, unless it already holds them."""
        if not (self._loaded is case and self._worker.running and self._can_time >= for_timing):
            self._set_up("load", case, self.precompiled, for_timing)
            self._loaded, self._can_time = case, for_timing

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
            if error.code == OUT_OF_MEMORY:
                raise ProblemTooLarge("the card ran out of memory") from None
            raise during(f"making the inputs and reference of {case}", error) from None

    def _try(self, case: Case, method: str, *args: object, deadline: float | None = None) -> Any:
        self._load(case)
        return self._call(method, *args, deadline=deadline)

    def _call(self, method: str, *args: object, deadline: float | None = None) -> Any:
        """Call a method that runs a config, and return its result, or the fault if it wrecks the worker."""
        if self._is_closed:
            raise DeviceLost("it was closed")
        try:
            result = self._worker.call(method, *args, deadline=deadline or self.deadline)
        except WorkerTimeout as error:
            return Fault("timeout", str(error))
        except WorkerDied as error:
            return Fault("environment" if error.is_external else "crash", str(error))
        except DriverError as error:
            self._worker.stop()  # most errors leave the context unusable
            if error.code in _NOT_THE_CONFIG:
                return Fault("environment", str(error))
            return Fault("launch_error" if error.code in _REFUSED else "crash", str(error))
        if isinstance(result, Fault) and result.cause in ("write_before", "write_after"):
            self._loaded = None  # it may have written beyond the guard bands too
        return result
