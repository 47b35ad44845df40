"""This module multiplies activations by a layer's weight, with the operators that the weight's format needs.

A format is JSON text, so that it can be an argument of a custom op. A layer's tensors go by these names:
`data`, `bias`, `scales`, `sums`, `order`, `input_scale` and `input_zero_point`.
"""

import dataclasses
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from kernelctl import ops
from kernelctl.nn.activations import apply_gate
from kernelctl.pytorch.routing import constant_when_traced

Tensors = Mapping[str, torch.Tensor]
DENSE = json.dumps({"operator": "gemm"})
_OPERATORS = {
    ops.DenseWeight: "gemm",
    ops.QuantizedWeight: "gemm_quant",
    ops.BlockFp8Weight: "gemm_fp8",
    ops.W8A8Weight: "gemm_w8a8",
}


def format_and_tensors(weight: Any) -> tuple[str, dict[str, torch.Tensor]]:
    """Return the format and the tensors of a weight that was read or quantised. The format leaves out N."""
    values = {field.name: getattr(weight, field.name) for field in dataclasses.fields(weight)}
    values |= values.pop("problem", {})
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    settings = {name: value for name, value in values.items() if isinstance(value, int | str) and name != "n"}
    return json.dumps({"operator": _OPERATORS[type(weight)], **settings}, sort_keys=True), tensors


@constant_when_traced
def settings_of(weight_format: str) -> tuple[tuple[str, Any], ...]:
    """Return the names and values in a format."""
    return _parsed(weight_format)


@cache
def _parsed(weight_format: str) -> tuple[tuple[str, Any], ...]:
    return tuple(json.loads(weight_format).items())


def multiply(x: torch.Tensor, weight_format: str, n: int, tensors: Tensors, activation: str | None = None) -> Any:
    """Return `linear(x)` for a weight of `n` rows. With an activation, the first half of the rows gate the second."""
    settings = dict(settings_of(weight_format))
    operator, rows = settings.pop("operator"), x.reshape(-1, x.shape[-1]).contiguous()
    data, bias = tensors["data"], tensors.get("bias")
    if operator == "gemm":
        y = ops.gemm(rows, data, **_epilogue(bias, activation))
    elif operator == "gemm_quant":
        weight = ops.QuantizedWeight(data, tensors.get("order"), bias, {**settings, "n": n})
        y = ops.gemm_quant(rows, weight, **_epilogue(None, activation))
    elif operator == "gemm_fp8":
        quantized = ops.quantize_fp8(rows.bfloat16())
        y = ops.gemm_fp8(quantized, (data, tensors["scales"]), **_epilogue(bias, activation)).to(x.dtype)
    else:
        y = _multiply_w8a8(rows, settings["activations"], tensors)
        y = y if activation is None else apply_gate(y, activation)
    return y.view(*x.shape[:-1], y.shape[1])


def _epilogue(bias: torch.Tensor | None, activation: str | None) -> dict[str, Any]:
    if activation is not None:
        return (
            {"epilogue": f"gated_{activation}"} if bias is None else {"epilogue": f"gated_{activation}", "bias": bias}
        )
    return {} if bias is None else {"epilogue": "acc + bias", "bias": bias}


def _multiply_w8a8(x: torch.Tensor, activations: str, tensors: Tensors) -> Any:
    data, sums = tensors["data"], tensors.get("sums")
    if activations == "static":
        a = ops.quantize_w8a8(x, data.dtype, scale=tensors["input_scale"], zero_point=tensors.get("input_zero_point"))
    else:
        a = ops.quantize_w8a8(x, data.dtype, per_tensor=activations == "tensor", symmetric=sums is None)
    return ops.gemm_w8a8(a, (data, tensors["scales"]), bias=tensors.get("bias"), b_sums=sums, out_dtype=x.dtype)
