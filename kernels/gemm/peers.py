"""What `kernelctl bench gemm` compares with."""

from collections.abc import Callable
from typing import Any


def cublas(a: Any, b: Any, d: Any, stream: int) -> Callable[[], None]:
    import torch

    on_stream = torch.cuda.ExternalStream(stream)
    with torch.cuda.stream(on_stream):
        a, b, d = (torch.from_dlpack(tensor) for tensor in (a, b, d))

    def run() -> None:
        with torch.cuda.stream(on_stream):
            torch.mm(a, b.t(), out=d)

    return run
