from typing import Any

from kernelctl.runtime.loading import built_in


def gemm(a: Any, b: Any, *, out: Any = None, stream: Any = None, workspace: Any = None, sms: int | None = None) -> Any:
    """`a @ b.T` with fp32 accumulation, for `a` of shape [M, K] and `b` of shape [N, K], both bf16 or both fp16.

    Rows must be dense, and may be any distance apart. Returns `out`, which is allocated if it is not given.
    """
    return built_in("gemm")._run({"a": a, "b": b, "d": out}, stream, workspace, sms)
