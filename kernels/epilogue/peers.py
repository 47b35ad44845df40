"""These are the peers that `kernelctl bench` compares the fused epilogues with."""

from collections.abc import Callable
from functools import cache
from typing import Any

from kernelctl.kernels.torch_peers import multiply, on_stream


def cublaslt_bias_gelu(a: Any, b: Any, bias: Any, d: Any, stream: int) -> Callable[[], None]:
    """Return a call of cuBLASLt's GEMM with its own fused bias and GELU."""
    import torch

    def run(a: Any, b: Any, bias: Any, d: Any) -> None:
        for layer in range(len(a)):
            torch._addmm_activation(bias[layer], a[layer], b[layer].t(), use_gelu=True, out=d[layer])

    return on_stream(stream, run, a, b, bias, d)


def silu_mul_add(a: Any, b: Any, gate: Any, residual: Any, d: Any, stream: int) -> Callable[[], Any]:
    """Return a call of cuBLAS followed by one elementwise kernel that Inductor compiles."""

    def run(a: Any, b: Any, gate: Any, residual: Any, d: Any) -> Any:
        return _compiled_silu_mul_add()(multiply(a, b, d), gate, residual)

    return on_stream(stream, run, a, b, gate, residual, d)


@cache
def _compiled_silu_mul_add() -> Any:
    import torch

    def elementwise(acc: Any, gate: Any, residual: Any) -> Any:
        return torch.nn.functional.silu(acc) * gate + residual

    return torch.compile(elementwise, dynamic=False, options={"compile_threads": 1})
