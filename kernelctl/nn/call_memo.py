"""This module lets the parts of a module share results for the length of one call."""

import threading
from typing import Any

import torch


class CallMemo:
    """A `CallMemo` holds values from the start of a module's call until its end, apart for each thread.

    Nothing outlives the call, so a tensor that changes between calls, or between a warm-up and the capture of a CUDA
    graph, never meets a stale result.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._calls: dict[int, dict[Any, Any]] = {}
        module.register_forward_pre_hook(self.start)
        module.register_forward_hook(self.finish, always_call=True)

    def start(self, module: torch.nn.Module, inputs: Any) -> None:
        self._open({})

    def finish(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        self._calls.pop(_thread(), None)

    def values(self) -> dict[Any, Any] | None:
        """Return the values of the call in progress, or None outside a call."""
        return self._calls.get(_thread())

    def _open(self, values: dict[Any, Any]) -> None:
        self._calls[_thread()] = values


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()
