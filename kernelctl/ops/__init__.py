"""This package has the built-in operators, as ordinary functions."""

from kernelctl.kernels.attention_decode.op import attention_decode
from kernelctl.kernels.checkpoints.checkpoint import Checkpoint, read_experts, read_quantized
from kernelctl.kernels.checkpoints.weights import BlockFp8Weight, DenseWeight, W8A8Weight
from kernelctl.kernels.gemm.op import gemm
from kernelctl.kernels.gemm_fp8.op import gemm_fp8
from kernelctl.kernels.gemm_grouped.op import gemm_grouped_contiguous, gemm_grouped_masked, gemm_grouped_offsets
from kernelctl.kernels.gemm_quant.op import dequantize, gemm_quant
from kernelctl.kernels.gemm_quant.rounding import quantize_weight
from kernelctl.kernels.gemm_quant.weight import QuantizedWeight
from kernelctl.kernels.gemm_w8a8.op import gemm_w8a8
from kernelctl.kernels.moe.experts import Experts
from kernelctl.kernels.moe.op import moe
from kernelctl.kernels.moe.packing import pack_experts
from kernelctl.kernels.moe_route.op import moe_route
from kernelctl.kernels.quantize_fp8.op import quantize_fp8
from kernelctl.kernels.quantize_w8a8.op import quantize_w8a8
from kernelctl.ops.preloading import preload

__all__ = [
    "BlockFp8Weight",
    "Checkpoint",
    "DenseWeight",
    "Experts",
    "QuantizedWeight",
    "W8A8Weight",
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
    "pack_experts",
    "preload",
    "quantize_fp8",
    "quantize_w8a8",
    "quantize_weight",
    "read_experts",
    "read_quantized",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # so that a pickle names the public place
