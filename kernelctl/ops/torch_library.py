"""The functions of `kernelctl.ops` again, on the custom ops that importing this registers.

Each takes apart what a schema cannot hold. Outputs' shapes are sliced rather than indexed, so that an input of the
wrong rank gets the operator's own error.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from kernelctl.errors import InputError
from kernelctl.kernels.attention_decode import op as attention
from kernelctl.kernels.epilogue.language import parse
from kernelctl.kernels.epilogue.specialize import spelled_out
from kernelctl.kernels.gemm import op as dense
from kernelctl.kernels.gemm_fp8 import op as fp8
from kernelctl.kernels.gemm_grouped import op as grouped
from kernelctl.kernels.gemm_quant import op as quant
from kernelctl.kernels.gemm_quant.weight import QuantizedWeight
from kernelctl.kernels.quantize_fp8 import op as quantize
from kernelctl.pytorch.custom_op import CustomOp

_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}

# Epilogues. Their inputs go as a list of tensors and a list of numbers, with the names of both in one string.

_INPUTS = "str input_names, Tensor[] tensors, float[] numbers"


def _call_fused(op: CustomOp, operands: dict[str, Any], keywords: dict[str, Any]) -> Any:
    options, tensors, numbers = {}, {}, {}
    for name, value in keywords.items():
        if name in op.options or name in ("out", "workspace", "stream"):
            options[name] = value
        elif isinstance(value, torch.Tensor):
            tensors[name] = value
        elif isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
            numbers[name] = float(value)
        else:
            raise InputError(f"epilogue: »{name}« must be a number or a torch tensor")
    names = " ".join([*tensors, *numbers])
    return op(**operands, input_names=names, tensors=list(tensors.values()), numbers=list(numbers.values()), **options)


def _run_fused(
    direct: Callable[..., object],
    *operands: Any,
    out: list[Any],
    input_names: str,
    tensors: list[Any],
    numbers: list[float],
    **options: Any,
) -> None:
    inputs = dict(zip(input_names.split(), [*tensors, *numbers], strict=True))
    direct(*operands, out=out[0] if len(out) == 1 else out, **options, **inputs)


@cache
def _parsed_types(epilogue: str) -> tuple[str | None, ...]:
    return tuple(each.dtype for each in parse(spelled_out(epilogue)).outputs.values())


# The compiler runs this, instead of tracing the parser.
_output_types = torch.compiler.assume_constant_result(lambda epilogue: _parsed_types(epilogue))


def _products(like: Any, shape: tuple[int, ...], dtype: Any, epilogue: str | None) -> list[Any]:
    types = (None,) if epilogue is None else _output_types(epilogue)
    return [like.new_empty(shape, dtype=_TYPES[each] if each else dtype) for each in types]


def _product_shape(a: Any, b: Any) -> tuple[int, ...]:
    return (*a.shape[:-1], *b.shape[-2:-1])


def _batched_shape(a: Any, b: Any, inputs: list[Any]) -> tuple[int, ...]:
    """The product has a batch axis if any tensor has one. A batch of one goes with any other."""
    batch: list[int] = []
    for tensor in (a, b, *inputs):
        if tensor.dim() == 3 and (not batch or batch[0] == 1):
            batch = [tensor.shape[0]]
    return (*batch, *a.shape[-2:-1], *b.shape[-2:-1])


# gemm and gemm_fp8

_GEMM = CustomOp(
    "gemm",
    f"Tensor a, Tensor b, {_INPUTS}",
    "str? epilogue, bool? tf32, SymInt? sms",
    lambda a, b, tensors, epilogue=None, **_: _products(a, _batched_shape(a, b, tensors), a.dtype, epilogue),
    lambda a, b, **rest: _run_fused(dense.gemm, a, b, **rest),
)
_GEMM_FP8 = CustomOp(
    "gemm_fp8",
    f"Tensor a, Tensor a_scales, Tensor b, Tensor b_scales, {_INPUTS}",
    "str? epilogue, SymInt? sms",
    lambda a, b, epilogue=None, **_: _products(a, _product_shape(a, b), torch.bfloat16, epilogue),
    lambda a, a_scales, b, b_scales, **rest: _run_fused(fp8.gemm_fp8, (a, a_scales), (b, b_scales), **rest),
)


def gemm(a: Any, b: Any, **keywords: Any) -> Any:
    return _call_fused(_GEMM, {"a": a, "b": b}, keywords)


def gemm_fp8(a: Any, b: Any, out: Any = None, **keywords: Any) -> Any:
    return _call_fused(_GEMM_FP8, _scaled("gemm_fp8", a, b), {"out": out, **keywords})


def _scaled(kernel: str, a: Any, b: Any) -> dict[str, Any]:
    (a, a_scales), (b, b_scales) = fp8.scaled_pair(f"{kernel}: a", a), fp8.scaled_pair(f"{kernel}: b", b)
    return {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales}


# quantize_fp8


def _quantized(x: Any, block_rows: int) -> list[Any]:
    """With the strides that the manifest gives them."""
    if x.dim() != 2 or block_rows < 1:
        raise InputError(f"quantize_fp8: x must be a matrix and block_rows positive, not {x.shape} and {block_rows}")
    rows, columns = (x.shape[0] + block_rows - 1) // block_rows, (x.shape[1] + 127) // 128
    strides = (1, (rows + 3) // 4 * 4) if block_rows == 1 else (columns, 1)
    scales = x.new_empty_strided((rows, columns), strides, dtype=torch.float32)
    return [x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales]


_QUANTIZE_FP8 = CustomOp("quantize_fp8", "Tensor x, int block_rows", "", _quantized, quantize.quantize_fp8)


def quantize_fp8(x: Any, *, block_rows: int = 1, **options: Any) -> Any:
    return _QUANTIZE_FP8(x=x, block_rows=block_rows, **options)


# The grouped GEMMs


def _run_grouped(
    direct: Callable[..., object],
    a: Any,
    b: Any,
    grouping: Any,
    out: list[Any],
    a_scales: Any = None,
    b_scales: Any = None,
    expected_m: int | None = None,
    **options: Any,
) -> None:
    operands = (a, b) if a_scales is None else ((a, a_scales), (b, b_scales))
    direct(*operands, out[0] if len(out) == 1 else out, grouping, expected_m, **options)


_CONTIGUOUS, _MASKED, _OFFSETS = (
    CustomOp(
        direct.__name__,
        "Tensor a, Tensor b, Tensor grouping",
        "Tensor? a_scales, Tensor? b_scales, SymInt? expected_m, SymInt? sms",
        lambda a, b, **_: _products(a, _product_shape(a, b), torch.bfloat16, None),
        partial(_run_grouped, direct),
    )
    for direct in (grouped.gemm_grouped_contiguous, grouped.gemm_grouped_masked, grouped.gemm_grouped_offsets)
)


def gemm_grouped_contiguous(
    a: Any, b: Any, out: Any, row_groups: Any, expected_m: int | None = None, **options: Any
) -> Any:
    return _CONTIGUOUS(**_grouped(a, b), out=out, grouping=row_groups, expected_m=expected_m, **options)


def gemm_grouped_masked(a: Any, b: Any, out: Any, counts: Any, expected_m: int, **options: Any) -> Any:
    return _MASKED(**_grouped(a, b), out=out, grouping=counts, expected_m=expected_m, **options)


def gemm_grouped_offsets(a: Any, b: Any, out: Any, offsets: Any, expected_m: int | None = None, **options: Any) -> Any:
    return _OFFSETS(**_grouped(a, b), out=out, grouping=offsets, expected_m=expected_m, **options)


def _grouped(a: Any, b: Any) -> dict[str, Any]:
    is_scaled = isinstance(a, (tuple, list)) or isinstance(b, (tuple, list))
    return _scaled("gemm_grouped", a, b) if is_scaled else {"a": a, "b": b}


# Quantised weights. A weight's tensors are inputs of the graph, so that one graph serves many layers.

_WEIGHT = "Tensor data, Tensor? order, str dtype, SymInt n, SymInt k, str packing_keys, SymInt[] packing"


def _apart(kernel: str, weight: QuantizedWeight) -> dict[str, Any]:
    if not isinstance(weight, QuantizedWeight):
        raise InputError(f"{kernel}: weight must come from read_quantized")
    packing = dict(weight.problem)
    named = {key: packing.pop(key) for key in ("dtype", "n", "k")}
    tensors = {"data": _tensor(kernel, weight.data), "order": _tensor(kernel, weight.order)}
    return {**tensors, **named, "packing_keys": " ".join(packing), "packing": list(packing.values())}


def _tensor(kernel: str, part: Any) -> Any:
    if part is None or isinstance(part, torch.Tensor):
        return part
    if (tensor := getattr(part, "tensor", None)) is None:
        raise InputError(f"{kernel}: torch cannot see the weight; import torch, and then use weight.cuda()")
    return tensor


def _together(arguments: dict[str, Any]) -> QuantizedWeight:
    """Takes the weight's parts out of `arguments`."""
    problem = {key: arguments.pop(key) for key in ("dtype", "n", "k")}
    problem.update(zip(arguments.pop("packing_keys").split(), arguments.pop("packing"), strict=True))
    return QuantizedWeight(arguments.pop("data"), arguments.pop("order", None), None, problem)


_GEMM_QUANT = CustomOp(
    "gemm_quant",
    f"Tensor x, {_WEIGHT}, {_INPUTS}",
    "Tensor? bias, str? epilogue, SymInt? sms",
    lambda x, n, dtype, epilogue=None, **_: _products(x, (*x.shape[:-1], n), _TYPES[dtype], epilogue),
    lambda x, **rest: _run_fused(quant.gemm_quant, x, _together(rest), **rest),
)
_DEQUANTIZE = CustomOp(
    "dequantize",
    _WEIGHT,
    "",
    lambda data, n, k, dtype, **_: _products(data, (n, k), _TYPES[dtype], None),
    lambda out, **rest: quant.dequantize(_together(rest), out=out[0] if len(out) == 1 else out),
)


def gemm_quant(x: Any, weight: QuantizedWeight, *, bias: Any = None, **keywords: Any) -> Any:
    operands = {"x": x, **_apart("gemm_quant", weight)}
    bias = _tensor("gemm_quant", weight.bias) if bias is None else bias
    return _call_fused(_GEMM_QUANT, operands, {"bias": bias, **keywords})


def dequantize(weight: QuantizedWeight, **options: Any) -> Any:
    return _DEQUANTIZE(**_apart("dequantize", weight), **options)


# attention_decode. Only with RoPE does it write the caches, and only then is the compiler told so.


def _attended(q: Any, return_lse: bool, **_: Any) -> list[Any]:
    return [q.new_empty(q.shape), *([q.new_empty(q.shape[:2], dtype=torch.float32)] if return_lse else [])]


_ATTENTION, _ATTENTION_APPENDING = (
    CustomOp(
        name,
        f"Tensor q, {caches}Tensor lengths, bool return_lse",
        "Tensor? page_table, str? layout, SymInt? typical_length, float? q_scale, float? k_scale, float? v_scale, "
        "SymInt? window, Tensor? sinks, float? soft_cap, SymInt? q_tokens, Tensor? tree_mask, SymInt? beams, "
        "Tensor? beam_sources, str? rope, Tensor? rope_table, Tensor? k_new, Tensor? v_new, SymInt? sms",
        _attended,
        lambda out, **rest: attention.attention_decode(**dict(zip(("out", "lse"), out, strict=False)), **rest),
        writes,
    )
    for name, caches, writes in [
        ("attention_decode", "Tensor k_cache, Tensor v_cache, ", ()),
        ("attention_decode_append", "", ("k_cache", "v_cache")),
    ]
)


def attention_decode(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any,
    page_table: Any = None,
    *,
    return_lse: bool = False,
    out: Any = None,
    lse: Any = None,
    **options: Any,
) -> Any:
    op = _ATTENTION_APPENDING if options.get("rope") else _ATTENTION
    with_lse = bool(return_lse) or lse is not None
    tensors = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "lengths": lengths, "page_table": page_table}
    return op(**tensors, return_lse=with_lse, out=(out, lse) if with_lse else out, **options)
