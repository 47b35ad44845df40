"""Noticing that a GPU is busy or throttled, and measuring again."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from kernelctl.measure.results import GpuState

MAX_DRIFT = 1.08  # of the control; the power limit moves it by 1%, and a process that shares the card doubles it
INTERVAL = 0.2  # seconds between controls, while nothing looks amiss
PAUSES = (0.05, 0.15, 0.4)  # seconds of waiting for a disturbance to pass
ATTEMPTS = 3
PATIENCE, PATIENCE_SHARE = 5.0, 0.25  # what a run may lose to disturbances: seconds, and a share of its time

Measured = TypeVar("Measured")


@dataclass
class InterferenceLog:
    warnings: list[str] = field(default_factory=list)
    repeated: int = 0  # measurements that were thrown away and taken again


class InterferenceMonitor:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.log, self._warn = InterferenceLog(), warn
        self._fastest = math.inf  # of all parts of all controls; some part fits even between another process's turns
        self._trouble: str | None = None  # at the last control
        self._looked, self._started, self._lost = -math.inf, time.monotonic(), 0.0

    def guard(
        self, measure: Callable[[], Measured], look: Callable[[], GpuState], is_suspect: Callable[[Measured], bool]
    ) -> tuple[Measured, str | None]:
        """A measurement, and what disturbed it. A disturbance that does not pass is waited for only once."""
        attempts_left = ATTEMPTS
        while True:
            before, began = self._trouble, time.monotonic()
            measured = measure()
            if time.monotonic() - self._looked >= INTERVAL or is_suspect(measured):
                self._judge(look())
            trouble = self._trouble or before
            if not trouble:
                return measured, None
            attempts_left -= 1
            may_repeat = attempts_left and self._lost < PATIENCE + PATIENCE_SHARE * (began - self._started)
            if not may_repeat or (self._trouble and (before or not self._passes(look))):
                self._note(f"{trouble}, so some times are marked `disturbed`")
                return measured, trouble
            self.log.repeated += 1
            self._lost += time.monotonic() - began

    def _passes(self, look: Callable[[], GpuState]) -> bool:
        for pause in PAUSES:
            time.sleep(pause)
            self._judge(look())
            if not self._trouble:
                return True
        self._lost += sum(PAUSES)
        return False

    def _judge(self, conditions: GpuState) -> None:
        self._looked, self._fastest = time.monotonic(), min(self._fastest, *conditions.control)
        has_drifted = statistics.fmean(conditions.control) > MAX_DRIFT * self._fastest
        if conditions.other_processes:
            self._note("another process has this GPU open")
        if conditions.throttles:
            self._trouble = f"the GPU is throttled by {' and '.join(conditions.throttles)}"
        elif has_drifted and conditions.other_processes:
            self._trouble = "another process is using the GPU"
        else:
            self._trouble = "the control measurement has drifted" if has_drifted else None

    def _note(self, warning: str) -> None:
        if warning not in self.log.warnings:
            self.log.warnings.append(warning)
            self._warn(warning)
