"""This module notices that a GPU is busy or throttled, and decides when to measure again."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kernelctl.measure.results import GpuState

MAX_DRIFT = 1.08  # of the control; the power limit moves it by 1%, and a process that shares the GPU doubles it
INTERVAL = 0.2  # seconds between controls, while nothing looks amiss
PAUSES = (0.05, 0.15, 0.4)  # seconds of waiting for a disturbance to pass
ATTEMPTS = 3
OPEN_ELSEWHERE = "another process has this GPU open"
MAX_LOST_SECONDS, MAX_LOST_SHARE = 5.0, 0.25  # a run may lose this long to disturbances, plus this share of its time


@dataclass
class InterferenceLog:
    """An `InterferenceLog` records what disturbed one GPU during a run."""

    warnings: list[str] = field(default_factory=list)
    repeated: int = 0  # measurements that were thrown away and taken again


class InterferenceMonitor:
    """An `InterferenceMonitor` decides whether each measurement on a GPU stands, or has to be taken again.

    Call `start`, then measure until `accepts` returns True. It goes by NVML and by the control, a fixed piece of work
    that takes the same time whenever the GPU is undisturbed.
    """

    def __init__(self, read_state: Callable[[], GpuState], warn: Callable[[str], None]) -> None:
        self.log, self._read_state, self._warn = InterferenceLog(), read_state, warn
        self.disturbed: str | None = None  # what disturbed the measurement that was last accepted
        self._fastest = math.inf  # of all parts of all controls; some part fits even between another process's turns
        self._trouble: str | None = None  # what the last control showed
        self._last_control, self._run_started, self._lost_seconds = -math.inf, time.monotonic(), 0.0

    def start(self) -> None:
        """Note that a new measurement begins."""
        self._attempts_left, self._attempt_started = ATTEMPTS, time.monotonic()

    def accepts(self, is_suspect: bool) -> bool:
        """Return whether the measurement just taken stands. A disturbance that does not pass is waited for only once.

        `is_suspect` asks for a control now, however recent the last one is.
        """
        before = self._trouble
        if is_suspect or time.monotonic() - self._last_control >= INTERVAL:
            self._run_control()
        self.disturbed = self._trouble or before
        if not self.disturbed:
            return True
        self._attempts_left -= 1
        allowance = MAX_LOST_SECONDS + MAX_LOST_SHARE * (self._attempt_started - self._run_started)
        may_repeat = self._attempts_left and self._lost_seconds < allowance
        if not may_repeat or (self._trouble and (before or not self._wait_until_calm())):
            self._warn_once(f"{self.disturbed}, so some times are marked `disturbed`")
            return True
        self.log.repeated += 1
        self._lost_seconds += time.monotonic() - self._attempt_started
        self._attempt_started = time.monotonic()
        return False

    def _wait_until_calm(self) -> bool:
        """Wait briefly for a disturbance to pass, and return whether it did."""
        for pause in PAUSES:
            time.sleep(pause)
            self._run_control()
            if not self._trouble:
                return True
        self._lost_seconds += sum(PAUSES)
        return False

    def _run_control(self) -> None:
        state = self._read_state()
        self._last_control, self._fastest = time.monotonic(), min(self._fastest, *state.control)
        has_drifted = statistics.fmean(state.control) > MAX_DRIFT * self._fastest
        if state.other_processes:
            self._warn_once(OPEN_ELSEWHERE)
        if state.throttles:
            self._trouble = f"the GPU is throttled by {' and '.join(state.throttles)}"
        elif has_drifted and state.other_processes:
            self._trouble = "another process is using the GPU"
        else:
            self._trouble = "the control measurement has drifted" if has_drifted else None

    def _warn_once(self, warning: str) -> None:
        if warning not in self.log.warnings:
            self.log.warnings.append(warning)
            self._warn(warning)
