"""Driver calls that raise instead of returning a status. Nothing is loaded until the first one."""

from functools import cache
from typing import Any

from kernelctl.errors import DriverError, MachineError

MINIMUM_VERSION = 13000  # cubins from NVRTC 13 load on no older driver


@cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *args: object) -> Any:
    status, *results = getattr(api(), name)(*args)
    if status:
        raise DriverError(name, status.name)
    return results[0] if len(results) == 1 else results


def start() -> None:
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
    start()
    return int(call("cuDeviceGetCount"))


def version() -> str:
    return _dotted(call("cuDriverGetVersion"))


def _dotted(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"
