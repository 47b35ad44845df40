"""These stand in for the W8A8 kernels. They know no macros, so they take int8 operands and, to quantise, bf16."""

import numpy as np
from fake_kernels import TENSOR_MAP, at, kernel, matrix

from kernelctl.device.host_arrays import decode, encode
from kernelctl.kernels.quantize_w8a8.reference import quantize
from kernelctl.spec.dtypes import DTYPES

ROW_SCALES = "QqQqQqQqQqii"


def column(address, stride, rows, dtype="<f4"):
    return matrix(address, rows, 1, stride, dtype) if address else np.zeros((rows, 1), dtype)


def product(a, b, d, scales, k, dtype):
    """Compute the product. Each matrix is its address and the elements between its rows."""
    m, n = scales[10:]
    sums = matrix(a[0], m, k, a[1], "i1").astype("f8") @ matrix(b[0], n, k, b[1], "i1").T
    sums -= column(*scales[6:8], m, "<i4") * column(*scales[8:10], n, "<i4").T
    bias = decode(column(*scales[4:6], n, dtype.storage), dtype).T
    values = sums * column(*scales[0:2], m) * column(*scales[2:4], n).T + bias
    matrix(d[0], m, n, d[1], dtype.storage)[:] = encode(values, dtype)


@kernel("^gemm_w8a8_wgmma$", f"{TENSOR_MAP} {TENSOR_MAP} {TENSOR_MAP} {ROW_SCALES} i")
def gemm_w8a8_wgmma(launch, a, b, d, scales, k):
    dtype = DTYPES["bf16" if d[1] == DTYPES["bf16"].tensor_map_code else "f16"]
    product((a[0], a[9]), (b[0], b[9]), (d[0], d[9] // 2), scales, k, dtype)


@kernel("^gemm_w8a8_mma$", f"Qqqq Qqqq Qqqq {ROW_SCALES} i")
def gemm_w8a8_mma(launch, a, b, d, scales, k):
    product(a[::2], b[::2], d[::2], scales, k, DTYPES["bf16"])


@kernel("^w8a8_reference$", "Q Q Q ? Q Q ? Q Q Q q q q")
def w8a8_reference(launch, a, a_scales, a_zeros, a_by_row, b, b_scales, b_by_row, bias, d, scale, m, n, k):
    left = (matrix(a, m, k, k, "i1") - column(a_zeros, a_by_row, m, "<i4")) * column(a_scales, a_by_row, m)
    right = matrix(b, n, k, k, "i1") * column(b_scales, b_by_row, n).astype("f8")
    matrix(d, m, n, n)[:] = left @ right.T + decode(column(bias, 1, n, "<u2"), DTYPES["bf16"]).T
    matrix(scale, m, n, n)[:] = np.sqrt(left**2 @ (right**2).T)


@kernel("^quantize_w8a8$", "Q q Q q i Qq Qq Q i Q Q")
def quantize_w8a8(launch, x, x_stride, q, q_stride, k, given, given_zero, ranges, range_count, scales, zeros):
    m = launch.grid[0]
    source = decode(matrix(x, m, k, x_stride, "<u2"), DTYPES["bf16"])
    static = (column(*given, m), column(*given_zero, m, "<i4")) if given[0] else ()
    results = quantize(source, "i8", not range_count, bool(zeros or given_zero[0]), *static)
    matrix(q, m, k, q_stride, "i1")[:] = results["q"]
    for name, address in (("scales", scales), ("zeros", zeros)):
        if address:
            at(address, results[name].size, results[name].dtype)[:] = results[name].ravel()
