"""These are the peers that `kernelctl bench` compares `gemm_quant` with. Each gets the same weights, repacked."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelctl.kernels.torch_peers import on_stream, prepared, vllm_ops
from kernelctl.runtime.loading import built_in

GROUP = 128
_CODE_BYTES, _SCALE_BYTES = 4096, 128  # of a block of 4-bit weights with one group
# vLLM's number for unsigned 4-bit codes less 8. Its fields are the width, the bias, and how NaNs are encoded.
_VLLM_UINT4B8 = (4 << 8) + (8 << 17) + (1 << 50)


def cublas_bf16(
    x: Any,
    weight: Any,
    order: Any,
    bias: Any,
    y: Any,
    stream: int,
    *,
    n: int,
    k: int,
    dtype: str,
    rows: int,
    rows8: int,
    rows6: int,
    rows5: int,
    rows3: int,
    rows2: int,
    group: int,
    zeros: int,
    permuted: int,
    weight_format: str,
) -> Callable[[], None]:
    """Return a call of cuBLAS on the weights, which are dequantised to bf16 beforehand."""
    import torch

    if dtype != "bf16" or bias is not None:
        raise ValueError("this peer is for bf16 with no bias")
    widths = {"rows": rows, "rows8": rows8, "rows6": rows6, "rows5": rows5, "rows3": rows3, "rows2": rows2}
    packing: dict[str, Any] = {"group": group, "zeros": zeros, "permuted": permuted, "weight_format": weight_format}
    matrix = built_in("dequantize")(weight=weight, order=order, n=n, k=k, **widths, **packing, stream=stream)

    def run(x: Any, matrix: Any, y: Any) -> None:
        torch.mm(x, matrix.t(), out=y)

    return on_stream(stream, run, x, matrix, y)


@dataclass
class _FourBitPeer(ABC):
    """This is a call of a library's kernel for symmetric 4-bit weights in groups of 128, on one set of inputs."""

    x: Any
    weight: Any
    y: Any
    stream: int
    m: int
    n: int
    k: int
    dtype: str
    rows4: int
    group: int
    zeros: int
    permuted: int
    biased: int

    def __post_init__(self) -> None:
        is_plain = not (self.zeros or self.permuted or self.biased)
        if (self.dtype, self.rows4, self.group) != ("bf16", self.k, GROUP) or self.n % 64 or not is_plain:
            raise ValueError("this peer is for bf16 and whole blocks of symmetric 4-bit weights in groups of 128")
        self._call = prepared(self.stream, self._prepare, self.x, self.weight, self.y)

    def __call__(self) -> Any:
        return self._call()

    @abstractmethod
    def _prepare(self, x: Any, weight: Any, y: Any) -> Callable[[], Any]:
        """Repack the weights for the library, and return the call to time."""


def unpacked_int4(weight: Any, n: int, k: int) -> tuple[Any, Any]:
    """Return packed weights' codes from 0 to 15 as [n, k], and their scales as [k / 128, n]."""
    import torch

    matrix = built_in("dequantize")(weight=weight, n=n, k=k)
    tables = weight.view(n // 64, k // GROUP, _CODE_BYTES + _SCALE_BYTES)[:, :, _CODE_BYTES:]
    scales = tables.contiguous().view(torch.bfloat16).transpose(0, 1).reshape(k // GROUP, n).contiguous()
    codes = matrix.view(n, -1, GROUP).float().div_(scales.t()[:, :, None]).round_().add_(8)
    return codes.to(torch.uint8).view(n, k), scales


class TorchInt4(_FourBitPeer):
    """This is a call of `torch._weight_int4pack_mm`."""

    def _prepare(self, x: Any, weight: Any, y: Any) -> Callable[[], Any]:
        import torch

        if self.m > 512:
            raise ValueError("this peer reads the weights again for every few rows, and takes too long above M = 512")
        codes, scales = unpacked_int4(weight, self.n, self.k)
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], dim=2)
        return lambda: torch._weight_int4pack_mm(x, packed, GROUP, scales_and_zeros)


class Marlin(_FourBitPeer):
    """This is a call of vLLM's Marlin, which reduces in fp32 and without atomics, as vLLM does by default."""

    def _prepare(self, x: Any, weight: Any, y: Any) -> Callable[[], None]:
        import torch

        ops, m, n, k = vllm_ops(), self.m, self.n, self.k
        codes, scales = unpacked_int4(weight, self.n, self.k)
        packed = ops.gptq_marlin_repack(eight_to_a_word(codes).t().contiguous(), k, n, 4)
        # It wants each 64 scales as a transposed 8 x 8 square.
        shuffled = scales.view(-1, 8, 8).mT.reshape(scales.shape)
        locks = x.new_zeros(torch.cuda.get_device_properties(x.device).multi_processor_count, dtype=torch.int32)
        absent = dict.fromkeys(["b_bias_or_none", "global_scale", "b_zeros_or_none"])
        layer = {"b_q_weight": packed, "b_scales": shuffled, "b_type_id": _VLLM_UINT4B8, "size_n": n, "size_k": k}
        options = {"use_atomic_add": False, "use_fp32_reduce": True, "is_zp_float": False}

        def run() -> None:
            ops.marlin_gemm(x, y, size_m=m, workspace=locks, **layer, **absent, **options)

        return run


class Machete(_FourBitPeer):
    """This is a call of vLLM's Machete, with the schedule that it chooses itself."""

    def _prepare(self, x: Any, weight: Any, y: Any) -> Callable[[], Any]:
        ops = vllm_ops()
        codes, scales = unpacked_int4(weight, self.n, self.k)
        packed = ops.machete_prepack_B(eight_to_a_word(codes).t(), x.dtype, _VLLM_UINT4B8, scales.dtype)
        absent = dict.fromkeys(["out_type", "group_zeros", "channel_scales", "token_scales", "schedule"])
        return lambda: ops.machete_mm(x, packed, _VLLM_UINT4B8, group_scales=scales, group_size=GROUP, **absent)


@dataclass
class Humming(_FourBitPeer):
    """This is a call of Humming."""

    pdl: bool = True

    def _prepare(self, x: Any, weight: Any, y: Any) -> Callable[[], None]:
        codes, scales = unpacked_int4(weight, self.n, self.k)
        tensors = {"weight": eight_to_a_word(codes), "weight_scale": scales.t().contiguous()}
        return humming_call(x, y, tensors, {"dtype": "uint4", "group_size": GROUP}, self.pdl)


def eight_to_a_word(codes: Any) -> Any:
    """Return [n, k] 4-bit codes as [n, k / 8] int32, with the first code in the lowest bits, as GPTQ packs them."""
    import torch

    return (codes[:, 1::2] << 4 | codes[:, ::2]).contiguous().view(torch.int32)


def humming_call(
    x: Any, y: Any, tensors: dict[str, Any], weight_format: dict[str, Any], pdl: bool, x_scales: Any = None
) -> Callable[[], None]:
    """Return a call of a Humming layer, with the config that its default table has for this many rows.

    `x_scales` are those of FP8 activations, as [k / 128, m], with m padded to a multiple of 4.
    """
    import torch
    from humming.layer import HummingLayer  # type: ignore[import-not-found]
    from humming.tune import get_heuristics_config  # type: ignore[import-not-found]

    (m, k), n, is_fp8 = x.shape, y.shape[1], x_scales is not None
    x_format = {"dtype": "float8e4m3", "group_size": GROUP} if is_fp8 else None
    with x.device:
        layer = HummingLayer(n, k, weight_format, x_format, pad_n_to_multiple=128, torch_dtype=torch.bfloat16)
    layer.load_from_tensors(tensors)
    layer.transform()
    # Given the whole table, it would compile every config in it.
    table = get_heuristics_config(layer.humming_config, use_m_major_input_scale=is_fp8)
    [config] = [config | {"use_pdl": pdl} for above, up_to, config in table if above < m <= up_to]
    compute = {"use_m_major_input_scale": True} if is_fp8 else None

    def run() -> None:
        layer(x, outputs=y, input_scale=x_scales, compute_config=compute, tuning_config=config)

    return run
