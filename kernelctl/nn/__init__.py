"""This package runs a torch model on the built-in operators. It needs torch, and `load` needs transformers too."""

from kernelctl.nn.loading import load
from kernelctl.nn.report import SwapReport
from kernelctl.nn.swapping import swap

__all__ = ["SwapReport", "load", "swap"]
