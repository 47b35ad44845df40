"""These are kernels as users write them for `kernelctl.define`."""

import kernelctl
from support import ROOT

RMS_NORM = (ROOT / "docs/examples/rms_norm.cu").read_text()

# Mode 1 is wrong, 2 crashes, 3 hangs, 4 writes past the end, and 5 does not compile.
TIMES = """template <int MODE>
__global__ void times(float* y, const float* x, float alpha, int n) {
    static_assert(MODE != 5, "no fifth mode");
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = alpha * x[i] + (MODE == 1 && i % 64 == 5);
    if (MODE == 2) __trap();
    while (MODE == 3) *(volatile float*)y = 0;
    if (MODE == 4 && i == 0) y[n] = 0;
}
"""

TAKE_ROWS = """__global__ void take_rows(float* y, const float* table, const long long* ids, int n) {
    for (int i = threadIdx.x; i < n; i += blockDim.x) y[size_t(blockIdx.x) * n + i] = table[ids[blockIdx.x] * n + i];
}
"""


def define_times(source=TIMES, modes=(0,), **keys):
    """Return y = alpha * x, with its block size as a param that needs no cubin of its own."""
    params = {"MODE": modes, "BLOCK": {"values": [64, 128], "scope": "runtime"}}
    usual = {"tensors": {"x": "in f32[n]", "y": "out f32[n]"}, "grid": "cdiv(n, BLOCK)", "block": "BLOCK"}
    usual |= {"params": params, "entry": "times<{MODE}>", "args": "y, x, f32(alpha), i32(n)"}
    return kernelctl.define(source, **usual | keys)


def define_norm():
    return kernelctl.define(
        RMS_NORM,
        params={"BLOCK": [128, 256]},
        tensors={"x": "in bf16[m, n]", "w": "in bf16[n]", "y": "out bf16[m, n]"},
        grid="m",
        block="BLOCK",
    )


def define_take_rows():
    return kernelctl.define(
        TAKE_ROWS,
        params={"BLOCK": {"values": [32, 64], "scope": "runtime"}},
        tensors={"table": "in f32[v, n]", "ids": "in i64[m]", "y": "out f32[m, n]"},
        grid="m",
        block="BLOCK",
    )
