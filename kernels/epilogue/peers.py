"""What `kernelctl bench epilogue` compares with."""

from collections.abc import Callable
from functools import cache
from typing import Any


def cublaslt_bias_gelu(a: Any, b: Any, bias: Any, d: Any, stream: int) -> Callable[[], None]:
    import torch

    def run(a: Any, b: Any, bias: Any, d: Any) -> None:
        torch._addmm_activation(bias, a, b.t(), use_gelu=True, out=d)

    return _on_stream(stream, run, a, b, bias, d)


def silu_mul_add(a: Any, b: Any, gate: Any, residual: Any, d: Any, stream: int) -> Callable[[], Any]:
    import torch

    def run(a: Any, b: Any, gate: Any, residual: Any, d: Any) -> Any:
        return _compiled_silu_mul_add()(torch.mm(a, b.t(), out=d), gate, residual)

    return _on_stream(stream, run, a, b, gate, residual, d)


@cache
def _compiled_silu_mul_add() -> Any:
    import torch

    def elementwise(acc: Any, gate: Any, residual: Any) -> Any:
        return torch.nn.functional.silu(acc) * gate + residual

    return torch.compile(elementwise, dynamic=False, options={"compile_threads": 1})


def _on_stream(stream: int, function: Callable[..., Any], *tensors: Any) -> Callable[[], Any]:
    import torch

    on_stream = torch.cuda.ExternalStream(stream)
    with torch.cuda.stream(on_stream):
        arguments = [torch.from_dlpack(tensor) for tensor in tensors]

    def run() -> Any:
        with torch.cuda.stream(on_stream):
            return function(*arguments)

    return run
