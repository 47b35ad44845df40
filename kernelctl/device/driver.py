"""This module calls the driver, and raises instead of returning a status. Nothing is loaded until the first call."""

from functools import cache
from typing import Any

from kernelctl.errors import DriverError, MachineError

MINIMUM_VERSION = 13000  # cubins from NVRTC 13 load on no older driver


@cache
def api() -> Any:
    """Return the driver's bindings."""
    from cuda.bindings import driver

    return driver


def call(name: str, *args: object) -> Any:
    """Call a driver function by name, and return its result, or a list of them."""
    status, *results = getattr(api(), name)(*args)
    if status:
        raise DriverError(name, status.name)
    return results[0] if len(results) == 1 else results


def start() -> None:
    """Initialise the driver, and check that it is new enough."""
    try:
        call("cuInit", 0)
    except RuntimeError:
        raise MachineError("no NVIDIA driver was found") from None
    except DriverError as error:
        raise MachineError(f"no usable GPU was found: {error}") from None
    if (found := call("cuDriverGetVersion")) < MINIMUM_VERSION:
        raise MachineError(
            f"the driver supports CUDA {_dotted(found)}, and cubins from NVRTC {_dotted(MINIMUM_VERSION)} need a "
            "newer one (580 or later)"
        )


def device_count() -> int:
    """Return how many GPUs this process can see."""
    start()
    return int(call("cuDeviceGetCount"))


def version() -> str:
    """Return the CUDA version that the driver supports, such as `13.0`."""
    return _dotted(call("cuDriverGetVersion"))


def _dotted(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
