"""This package has one module for each compiler, and says which one builds for a target."""

from kernelctl.compiler.backends import hiprtc, nvrtc
from kernelctl.compiler.interface import Compiler
from kernelctl.spec.target import Target

BACKENDS: dict[str, Compiler] = {"nvrtc": nvrtc, "hiprtc": hiprtc}
_DEFAULT_FOR_VENDOR = {"nvidia": "nvrtc", "amd": "hiprtc"}


def default_backend(target: Target) -> str:
    """Return the name of the back end that builds for a target."""
    return _DEFAULT_FOR_VENDOR[target.vendor]
