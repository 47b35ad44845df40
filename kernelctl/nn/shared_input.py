"""This module runs the layers that take one input, such as Q, K and V, as one GEMM, with no change to their caller."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelctl.nn.call_memo import CallMemo
from kernelctl.nn.stacking import can_run_together, run_together

_MOST_ROWS_TO_COPY = 128  # beyond about this, copying the outputs apart costs more than the launches that fusing saves


class SharedInput(CallMemo):
    """A `SharedInput` computes all its layers' outputs when the first is called, and hands each layer its own.

    It does so only during a call of their parent. `takes_views` says that the parent can use outputs whose rows are
    not adjacent.
    """

    def __init__(self, parent: torch.nn.Module, names: Sequence[str], takes_views: bool) -> None:
        super().__init__(parent)
        self.names, self._takes_views = tuple(names), takes_views
        for name in names:
            parent._modules[name].shared_input = self

    def start(self, module: torch.nn.Module, inputs: Any) -> None:
        self._open({"layers": [module._modules.get(name) for name in self.names]})

    def output_of(self, layer: torch.nn.Module, x: torch.Tensor) -> Any:
        """Return a layer's output, or None if the layer must compute it alone."""
        if (values := self.values()) is None or not any(each is layer for each in values["layers"]):
            return None
        layers = values["layers"]
        index = [each is layer for each in layers].index(True)
        if index == 0:
            values["input"] = None
            may_copy = (
                self._takes_views or torch.compiler.is_compiling() or x.numel() <= _MOST_ROWS_TO_COPY * x.shape[-1]
            )
            if may_copy and can_run_together(x, layers):
                outputs = run_together(x, layers).split([each.out_features for each in layers], dim=-1)
                values["input"], values["outputs"] = x, list(outputs)
        if values.get("input") is not x:
            return None
        output, values["outputs"][index] = values["outputs"][index], None
        return output if output is None or self._takes_views else output.contiguous()
