"""The built-in operators, as ordinary functions."""

from typing import Any

from kernelctl.kernels.gemm.op import gemm
from kernelctl.runtime.loading import built_in
from kernelctl.spec.manifest_reader import built_in_kernels

__all__ = ["gemm", "preload"]


def preload(*kernels: str, device: int | None = None, **choices: Any) -> None:
    """`Kernel.preload` for the named built-in kernels, or for all of them."""
    for name in kernels or built_in_kernels():
        built_in(name).preload(device=device, **choices)
