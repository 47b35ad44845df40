"""These helpers let the built-in kernels' peers run torch code on the benchmark's stream."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any


def multiply(a: Any, b: Any, d: Any) -> Any:
    """Write `a @ b.T` to `d` and return it. A batch of one uses the unbatched routine, as an application would."""
    import torch

    if len(a) > 1:
        return torch.bmm(a, b.mT, out=d)
    torch.mm(a[0], b[0].t(), out=d[0])
    return d


def on_stream(stream: int, function: Callable[..., Any], *tensors: Any) -> Callable[[], Any]:
    """Return a callable that runs `function` on that stream, passing it the tensors as torch tensors."""
    import torch

    external = torch.cuda.ExternalStream(stream)
    with torch.cuda.stream(external):
        arguments = [tensor and torch.from_dlpack(tensor) for tensor in tensors]

    def run() -> Any:
        with torch.cuda.stream(external):
            return function(*arguments)

    return run


def prepared(stream: int, prepare: Callable[..., Callable[[], Any]], *tensors: Any) -> Callable[[], Any]:
    """Return the call that `prepare` makes from the tensors, to run on that stream. Only the call is timed.

    `prepare` runs on another stream, because torch reuses memory only within a stream. Memory that a call frees is
    still written by the graph that captured it, and so must not come to hold another peer's weights.
    """
    import torch

    def prepare_aside(*tensors: Any) -> Callable[[], Any]:
        torch.cuda.synchronize()
        with torch.cuda.stream(_preparing_stream()):
            call = prepare(*tensors)
        torch.cuda.synchronize()
        return call

    return on_stream(stream, on_stream(stream, prepare_aside, *tensors)())


@cache
def _preparing_stream() -> Any:
    import torch

    return torch.cuda.Stream()


def vllm_ops() -> Any:
    """Return the torch operators of vLLM's compiled library."""
    import torch

    import_module("vllm._C_stable_libtorch")
    return torch.ops._C
