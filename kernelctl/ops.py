"""The built-in operators, as ordinary functions."""

from typing import Any

from kernelctl.kernels.attention_decode.op import attention_decode
from kernelctl.kernels.gemm.op import gemm
from kernelctl.kernels.gemm_fp8.op import gemm_fp8
from kernelctl.kernels.gemm_grouped.op import gemm_grouped_contiguous, gemm_grouped_masked, gemm_grouped_offsets
from kernelctl.kernels.gemm_quant.op import dequantize, gemm_quant
from kernelctl.kernels.gemm_quant.weight import QuantizedWeight, read_quantized
from kernelctl.kernels.quantize_fp8.op import quantize_fp8
from kernelctl.runtime.loading import built_in
from kernelctl.spec.manifest_reader import built_in_kernels

__all__ = [
    "QuantizedWeight",
    "attention_decode",
    "dequantize",
    "gemm",
    "gemm_fp8",
    "gemm_grouped_contiguous",
    "gemm_grouped_masked",
    "gemm_grouped_offsets",
    "gemm_quant",
    "preload",
    "quantize_fp8",
    "read_quantized",
]


def preload(*kernels: str, device: int | None = None, **choices: Any) -> None:
    """`Kernel.preload` for the named built-in kernels, or for all of them."""
    for name in kernels or built_in_kernels():
        built_in(name).preload(device=device, **choices)
