"""This module reads a GPU's state from NVML. It never changes a clock or a limit."""

import uuid
from contextlib import suppress

import pynvml

# The ordinary power limit is not among these. Long kernels meet it by design.
_THROTTLES = {
    pynvml.nvmlClocksEventReasonHwSlowdown: "a hardware slowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "the power brake",
}


class NvmlReader:
    """An `NvmlReader` reports on one GPU. Where NVML cannot say, as in a MIG slice, it reports nothing."""

    def __init__(self, card_uuid: str) -> None:
        self._device = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid.UUID(card_uuid)}")

    def other_processes(self) -> int:
        """Return how many other processes use the GPU. Their ids would not help, since a container sees other ones."""
        with suppress(pynvml.NVMLError):
            if self._device:
                return max(len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._device)) - 1, 0)
        return 0

    def throttles(self) -> tuple[str, ...]:
        """Return the reasons for which the GPU is running slowly now."""
        with suppress(pynvml.NVMLError):
            if self._device:
                reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._device)
                return tuple(dict.fromkeys(name for bit, name in _THROTTLES.items() if reasons & bit))
        return ()
