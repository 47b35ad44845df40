"""These are the peers that `kernelctl bench` compares `gemm_quant` with. Each gets the same weights, repacked."""

from collections.abc import Callable
from typing import Any

from kernelctl.kernels.gemm.peers import on_stream
from kernelctl.runtime.loading import built_in

_CODE_BYTES, _SCALE_BYTES = 4096, 128  # of a block of 4-bit weights with one group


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
) -> Callable[[], None]:
    """Return a call of cuBLAS on the weights, which are dequantised to bf16 beforehand."""
    import torch

    if dtype != "bf16" or bias is not None:
        raise ValueError("this peer is for bf16 with no bias")
    widths = {"rows": rows, "rows8": rows8, "rows6": rows6, "rows5": rows5, "rows3": rows3, "rows2": rows2}
    matrix = built_in("dequantize")(
        weight=weight, order=order, n=n, k=k, **widths, group=group, zeros=zeros, permuted=permuted, stream=stream
    )

    def run(x: Any, matrix: Any, y: Any) -> None:
        torch.mm(x, matrix.t(), out=y)

    return on_stream(stream, run, x, matrix, y)


def torch_int4(
    x: Any, weight: Any, stream: int, *, m: int, n: int, k: int, dtype: str, rows4: int, group: int, zeros: int
) -> Callable[[], Any]:
    """Return a call of `torch._weight_int4pack_mm`."""
    import torch

    if (dtype, rows4, group, zeros) != ("bf16", k, 128, 0) or n % 64:
        raise ValueError("this peer is for bf16 and whole blocks of symmetric 4-bit weights in groups of 128")
    if m > 512:
        raise ValueError("this peer reads the weights again for every few rows, and takes too long above M = 512")
    external = torch.cuda.ExternalStream(stream)
    with torch.cuda.stream(external):
        x, weight = torch.from_dlpack(x), torch.from_dlpack(weight)
        matrix = built_in("dequantize")(weight=weight, n=n, k=k)
        tables = weight.view(n // 64, k // 128, _CODE_BYTES + _SCALE_BYTES)[:, :, _CODE_BYTES:]
        scales = tables.contiguous().view(torch.bfloat16).transpose(0, 1).reshape(k // 128, n)
        codes = (matrix.view(n, -1, 128).float() / scales.t()[:, :, None]).round().add(8).to(torch.uint8).view(n, k)
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], dim=2)

    def run() -> Any:
        with torch.cuda.stream(external):
            return torch._weight_int4pack_mm(x, packed, 128, scales_and_zeros)

    return run
