"""How a worker process finds its GPU."""

from kernelctl.device import driver
from kernelctl.device.context import context_for
from kernelctl.errors import DriverError, MachineError
from kernelctl.measure.session import Session


class Census:
    """Counts the GPUs without making a context on any."""

    count = staticmethod(driver.device_count)


def session_on(device: int, benchmark: bool) -> Session:
    if device >= (count := driver.device_count()):
        raise MachineError(f"there is no GPU {device}: this machine has {count}, numbered from 0")
    try:
        context_for(device).make_current()
        return Session(benchmark)
    except DriverError as error:
        raise MachineError(f"GPU {device} cannot be used: {error}") from None
