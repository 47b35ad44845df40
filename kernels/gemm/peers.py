"""This is the peer that `kernelctl bench` compares the GEMM with."""

from collections.abc import Callable
from typing import Any

from kernelctl.kernels.torch_peers import multiply, on_stream


def cublas(a: Any, b: Any, d: Any, dtype: str, stream: int) -> Callable[[], None]:
    """Return a call of cuBLAS, through torch."""
    import torch

    def run(a: Any, b: Any, d: Any) -> None:
        torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
        multiply(a, b, d)

    return on_stream(stream, run, a, b, d)
