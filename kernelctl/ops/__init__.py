"""This package has the built-in operators, as ordinary functions."""

from kernelctl.kernels.attention_decode.op import attention_decode
from kernelctl.kernels.gemm.op import gemm
from kernelctl.kernels.gemm_fp8.op import gemm_fp8
from kernelctl.kernels.gemm_grouped.op import gemm_grouped_contiguous, gemm_grouped_masked, gemm_grouped_offsets
from kernelctl.kernels.gemm_quant.op import dequantize, gemm_quant
from kernelctl.kernels.gemm_quant.weight import QuantizedWeight, read_quantized
from kernelctl.kernels.gemm_w8a8.op import gemm_w8a8
from kernelctl.kernels.moe.experts import Experts
from kernelctl.kernels.moe.op import moe
from kernelctl.kernels.moe_route.op import moe_route
from kernelctl.kernels.quantize_fp8.op import quantize_fp8
from kernelctl.kernels.quantize_w8a8.op import quantize_w8a8
from kernelctl.ops.preloading import preload

__all__ = [
    "Experts",
    "QuantizedWeight",
    "attention_decode",
    "dequantize",
    "gemm",
    "gemm_fp8",
    "gemm_grouped_contiguous",
    "gemm_grouped_masked",
    "gemm_grouped_offsets",
    "gemm_quant",
    "gemm_w8a8",
    "moe",
    "moe_route",
    "preload",
    "quantize_fp8",
    "quantize_w8a8",
    "read_quantized",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # so that a pickle names the public place
