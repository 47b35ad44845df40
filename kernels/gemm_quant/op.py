"""This module maps the arguments of `ops.gemm_quant` and `ops.dequantize` to their kernels'."""

from typing import Any

import numpy as np

from kernelctl.errors import InputError
from kernelctl.kernels.epilogue.call import is_gated, run_product, uses
from kernelctl.kernels.gemm_quant.weight import QuantizedWeight
from kernelctl.runtime.built_in_call import call_built_in
from kernelctl.runtime.interop import tensor_info


def gemm_quant(
    x: Any,
    weight: QuantizedWeight,
    *,
    bias: Any = None,
    out: Any = None,
    epilogue: str | None = None,
    stream: Any = None,
    workspace: Any = None,
    sms: int | None = None,
    **inputs: Any,
) -> Any:
    """Return `x @ dequantize(weight).T + bias`, summed in fp32, for `x` of shape [M, K] and the weight's dtype.

    `bias` takes the place of the layer's own. `out` is allocated if it is not given.
    `epilogue` is as for `gemm`. Its `acc` includes the bias, unless the text uses `bias` itself.
    A gated one takes a weight that was read with `gated=True`.
    """
    arguments = _arguments("gemm_quant", weight)
    if weight.problem.get("gated", 0) != int(is_gated(epilogue, inputs)):
        raise InputError(
            "gemm_quant: a weight that is read with gated=True needs a gated epilogue, such as gated_silu, "
            "and a gated epilogue needs such a weight"
        )
    bias = weight.bias if bias is None else bias
    if epilogue is not None and bias is not None and uses(epilogue, "bias"):
        inputs["bias"], bias = bias, None
    arguments.update(x=x, bias=bias, biased=int(bias is not None))
    if epilogue is not None or inputs:
        product = ((*tensor_info("gemm_quant: x", x)[0][:1], weight.shape[0]), weight.problem["dtype"])
        return run_product("gemm_quant", arguments, product, epilogue, inputs, out, stream, workspace, sms)
    arguments["y"] = out
    return call_built_in("gemm_quant", None, arguments, stream, workspace, sms)


def dequantize(weight: QuantizedWeight, *, out: Any = None, stream: Any = None) -> Any:
    """Return the 16-bit matrix of shape [N, K] that `gemm_quant` multiplies by, with its columns in X's order."""
    return call_built_in("dequantize", None, {**_arguments("dequantize", weight), "matrix": out}, stream, None, None)


def _arguments(kernel: str, weight: QuantizedWeight) -> dict[str, Any]:
    if not isinstance(weight, QuantizedWeight):
        raise InputError(f"{kernel}: weight must come from read_quantized, and is a {type(weight).__name__}")
    if isinstance(weight.data, np.ndarray):
        raise InputError(f"{kernel}: weight is not on a GPU; use weight.cuda()")
    # A gated kernel assumes `gated`, and the others' custom ops have no place for it.
    problem = {name: value for name, value in weight.problem.items() if name != "gated"}
    return {"weight": weight.data, "order": weight.order, **problem}
