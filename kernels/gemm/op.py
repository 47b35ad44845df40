from typing import Any

from kernelctl.kernels.epilogue.call import run_fused
from kernelctl.runtime.loading import built_in


def gemm(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    epilogue: str | None = None,
    stream: Any = None,
    workspace: Any = None,
    sms: int | None = None,
    **inputs: Any,
) -> Any:
    """`a @ b.T` with fp32 accumulation, for `a` of shape [M, K] and `b` of shape [N, K], both bf16 or both fp16.

    Rows must be dense, and may be any distance apart. Returns `out`, which is allocated if it is not given.
    `epilogue` is an elementwise expression of the sums, `acc`, and of `inputs`: see docs/epilogues.md.
    """
    if epilogue is not None or inputs:
        return run_fused("gemm", {"a": a, "b": b}, epilogue, inputs, out, stream, workspace, sms)
    return built_in("gemm")._run({"a": a, "b": b, "d": out}, stream, workspace, sms)
