"""What `kernelctl bench` compares the FP8 GEMM with."""

from collections.abc import Callable
from typing import Any


def cublaslt(a: Any, a_scales: Any, b: Any, b_scales: Any, stream: int) -> Callable[[], Any]:
    import torch
    from torch.nn.functional import ScalingType, scaled_mm

    on_stream = torch.cuda.ExternalStream(stream)
    with torch.cuda.stream(on_stream):
        a, a_scales, b, b_scales = (torch.from_dlpack(tensor) for tensor in (a, a_scales, b, b_scales))

    def run() -> Any:
        with torch.cuda.stream(on_stream):
            recipes = (a_scales, ScalingType.BlockWise1x128, b_scales.t(), ScalingType.BlockWise128x128)
            return scaled_mm(a, b.t(), *recipes, output_dtype=torch.bfloat16)

    return run
