"""This module defines the linear layer of GPT-2 and its relatives, whose weight is [K, N]."""

from typing import Any

import torch
from transformers import pytorch_utils

from kernelctl.nn.eligibility import takes_call
from kernelctl.nn.products import DENSE, multiply


class Conv1D(pytorch_utils.Conv1D):
    """A `Conv1D` is transformers', but runs on `ops.gemm` whenever a swapped `Linear` would."""

    def forward(self, x: torch.Tensor) -> Any:
        if takes_call(x, [self.weight, self.bias]):
            return multiply(x, DENSE, self.nf, {"data": self.weight.T, "bias": self.bias})
        return super().forward(x)
