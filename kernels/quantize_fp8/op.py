"""This module maps the arguments of `ops.quantize_fp8` to its kernel's."""

from typing import Any

from kernelctl.kernels.gemm_fp8.op import scaled_pair
from kernelctl.runtime.built_in_call import call_built_in


def quantize_fp8(x: Any, *, block_rows: int = 1, out: Any = None, stream: Any = None) -> Any:
    """Return a bf16 matrix as the pair of (e4m3 values, float32 scales) that `gemm_fp8` takes.

    One scale covers `block_rows` x 128 elements: 1 for activations, 128 for weights. `out` is a pair to write into.
    """
    q, scales = (None, None) if out is None else scaled_pair("quantize_fp8: out", out)
    return call_built_in(
        "quantize_fp8", None, {"block_rows": block_rows, "x": x, "q": q, "scales": scales}, stream, None, None
    )
