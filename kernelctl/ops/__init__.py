"""The built-in operators, as ordinary functions."""

from typing import Any

from kernelctl.kernels.attention_decode import op as _attention
from kernelctl.kernels.gemm import op as _dense
from kernelctl.kernels.gemm_fp8 import op as _fp8
from kernelctl.kernels.gemm_grouped import op as _grouped
from kernelctl.kernels.gemm_quant import op as _quant
from kernelctl.kernels.gemm_quant.weight import QuantizedWeight, read_quantized
from kernelctl.kernels.quantize_fp8 import op as _quantize
from kernelctl.ops.routing import routed as _routed
from kernelctl.runtime.loading import built_in as _built_in
from kernelctl.spec.manifest.reader import built_in_kernels as _built_in_kernels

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

attention_decode = _routed(_attention.attention_decode)
dequantize = _routed(_quant.dequantize)
gemm = _routed(_dense.gemm)
gemm_fp8 = _routed(_fp8.gemm_fp8)
gemm_grouped_contiguous = _routed(_grouped.gemm_grouped_contiguous)
gemm_grouped_masked = _routed(_grouped.gemm_grouped_masked)
gemm_grouped_offsets = _routed(_grouped.gemm_grouped_offsets)
gemm_quant = _routed(_quant.gemm_quant)
quantize_fp8 = _routed(_quantize.quantize_fp8)


def preload(*kernels: str, device: int | None = None, **choices: Any) -> None:
    """`Kernel.preload` for the named built-in kernels, or for all of them."""
    for name in kernels or _built_in_kernels():
        _built_in(name).preload(device=device, **choices)
