"""These are the peers that `kernelctl bench` compares the fused epilogues with."""

from collections.abc import Callable
from functools import cache
from typing import Any

from kernelctl.kernels.torch_peers import multiply, on_stream, prepared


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


def gated(a: Any, b: Any, epilogue: str, stream: int, bias: Any = None) -> Callable[[], Any]:
    """Return a call of cuBLAS on the stacked weight, followed by one elementwise kernel that Inductor compiles."""
    activation = epilogue.removeprefix("gated_").removesuffix("_bias")

    def prepare(a: Any, b: Any, bias: Any) -> Callable[[], Any]:
        product = a.new_empty(*a.shape[:2], b.shape[1])
        return lambda: _compiled_gate()(multiply(a, b, product), bias, activation)

    return prepared(stream, prepare, a, b, bias)


def gate_in_torch(product: Any, bias: Any, activation: str) -> Any:
    """Return the activation of the first half of each row of a batch of products, times the second half."""
    from torch.nn import functional

    gate, up = (product.float() if bias is None else product.float() + bias[:, None]).chunk(2, dim=-1)
    if activation == "swiglu_oai":
        gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        active = gate * (1.702 * gate).sigmoid()
    elif activation == "relu2":
        active = gate.relu().square()
    elif activation == "silu":
        active = functional.silu(gate)
    else:
        active = functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
    return (active * up).to(product.dtype)


@cache
def _compiled_gate() -> Any:
    import torch

    return torch.compile(gate_in_torch, dynamic=False, options={"compile_threads": 1})


@cache
def _compiled_silu_mul_add() -> Any:
    import torch

    def elementwise(acc: Any, gate: Any, residual: Any) -> Any:
        return torch.nn.functional.silu(acc) * gate + residual

    return torch.compile(elementwise, dynamic=False, options={"compile_threads": 1})
