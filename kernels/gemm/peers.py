"""What `kernelctl bench gemm` compares with, and what the other GEMMs' peers have in common with it."""

from collections.abc import Callable
from typing import Any


def cublas(a: Any, b: Any, d: Any, dtype: str, stream: int) -> Callable[[], None]:
    import torch

    def run(a: Any, b: Any, d: Any) -> None:
        torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
        multiply(a, b, d)

    return on_stream(stream, run, a, b, d)


def multiply(a: Any, b: Any, d: Any) -> Any:
    """A batch of one goes to the plain routine, as it would in an application."""
    import torch

    if len(a) > 1:
        return torch.bmm(a, b.mT, out=d)
    torch.mm(a[0], b[0].t(), out=d[0])
    return d


def on_stream(stream: int, function: Callable[..., Any], *tensors: Any) -> Callable[[], Any]:
    """A call of `function` with torch's views of the tensors, on that stream."""
    import torch

    external = torch.cuda.ExternalStream(stream)
    with torch.cuda.stream(external):
        arguments = [tensor and torch.from_dlpack(tensor) for tensor in tensors]

    def run() -> Any:
        with torch.cuda.stream(external):
            return function(*arguments)

    return run
