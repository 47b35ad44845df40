"""This package has one module for each compiler, and says which one builds for a target."""

from kernelctl.compiler.backends import hiprtc, nvcc, nvrtc
from kernelctl.compiler.interface import Compiler
from kernelctl.spec.target import Target

BACKENDS: dict[str, Compiler] = {"nvrtc": nvrtc, "nvcc": nvcc, "hiprtc": hiprtc}


def backend_name(target: Target, compiler: str) -> str:
    """Return the name of the back end that builds for a target. A variant's `compiler` chooses among NVIDIA's."""
    return "hiprtc" if target.vendor == "amd" else compiler
