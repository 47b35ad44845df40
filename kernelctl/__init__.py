"""Tune CUDA kernels on a GPU, commit the winners, and call them from Python or C++.

Importing this neither initialises CUDA nor loads a compiler, so it is safe before a fork.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kernelctl.errors import DriverError, InputError, KernelctlError, MachineError
from kernelctl.version import __version__ as __version__

if TYPE_CHECKING:
    from kernelctl import nn as nn
    from kernelctl import ops
    from kernelctl.api.define import define
    from kernelctl.api.results import TuneResults
    from kernelctl.api.tune_kernel import tune
    from kernelctl.runtime.kernel import Kernel
    from kernelctl.runtime.loading import load
    from kernelctl.tuner.cost.waves import pick_by_waves

__all__ = [
    "DriverError",
    "InputError",
    "Kernel",
    "KernelctlError",
    "MachineError",
    "TuneResults",
    "define",
    "load",
    "ops",
    "pick_by_waves",
    "tune",
]

# Each compiler process imports this package, and needs none of these.
_HOMES = {
    "Kernel": "runtime.kernel",
    "TuneResults": "api.results",
    "define": "api.define",
    "tune": "api.tune_kernel",
    "load": "runtime.loading",
    "pick_by_waves": "tuner.cost.waves",
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "nn"):  # nn needs torch, so it is not in __all__
        return importlib.import_module(f"kernelctl.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"kernelctl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'kernelctl' has no attribute {name!r}")
