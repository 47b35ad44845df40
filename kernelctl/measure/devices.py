"""This module says which GPUs are wanted, and opens one in a worker process."""

from dataclasses import dataclass

from kernelctl.device import driver
from kernelctl.device.context import context_for
from kernelctl.errors import DriverError, MachineError
from kernelctl.measure.worker.gpu_worker import GpuWorker
from kernelctl.measure.worker.timer import Suspensions
from kernelctl.spec.target import GpuModel


@dataclass(frozen=True)
class GpuFilter:
    """A `GpuFilter` accepts the GPUs that --target or --gpu asks for."""

    gpu: GpuModel | None
    by_name: bool

    def fits(self, gpu: GpuModel) -> bool:
        """Return whether a model of GPU is wanted."""
        return not self.gpu or (gpu.name == self.gpu.name if self.by_name else self.gpu.target in gpu.targets)

    def __str__(self) -> str:
        return "any GPU" if not self.gpu else self.gpu.name if self.by_name else self.gpu.target


class DeviceCounter:
    """A `DeviceCounter` counts the GPUs, in a worker process, without making a context on any."""

    count = staticmethod(driver.device_count)


def open_gpu_worker(device: int, benchmark: bool) -> GpuWorker:
    """Return the object that a worker process serves, with that GPU's context made current."""
    Suspensions.watch()
    if device >= (count := driver.device_count()):
        raise MachineError(f"there is no GPU {device}: this machine has {count}, numbered from 0")
    try:
        context_for(device).make_current()
        return GpuWorker(benchmark)
    except DriverError as error:
        raise MachineError(f"GPU {device} cannot be used: {error}") from None
