// The product of the dequantised operands in fp32. It shares nothing with the kernels that it checks: it takes the zero
// point off each element, and never reads B's sums. It is itself tested against float64 NumPy.
//
// Each element also gets a scale for its tolerance: the root of the sum of its terms' squares.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "reference_tile.cuh"
#ifdef FUSED
#include "fused/reference.cuh"
#endif

using i64 = long long;

#ifdef q_dtype_i8
using Element = signed char;
#else
using Element = __nv_fp8_e4m3;
#endif
#ifdef dtype_bf16
using Bias = __nv_bfloat16;
#else
using Bias = __half;
#endif

// All tensors are contiguous. An epilogue is told that each value is good to `error` times its scale.
extern "C" __global__ void w8a8_reference(const Element* a, const float* a_scales, const int* a_zeros, bool a_by_row, const Element* b,
                                          const float* b_scales, bool b_by_row, const Bias* bias, float* d, float* scale, i64 m, i64 n,
                                          i64 k, float error
#ifdef FUSED
                                          , const kc::fused::Reference fused
#endif
) {
    kc::ReferenceTile<> tile(blockIdx.x, m, n);
    tile.multiply(k, [&](i64 row, i64 at) { return float(a[row * k + at]) - (a_zeros ? a_zeros[row * a_by_row] : 0); },
                  [&](i64 column, i64 at) { return float(b[column * k + at]); });
    tile.each([&](i64 row, i64 column, float sum, float squares) {
        const double factor = double(a_scales[row * a_by_row]) * b_scales[column * b_by_row];
        const double value = sum * factor + (bias ? float(bias[column]) : 0), size = sqrtf(squares) * fabs(factor);
#ifdef FUSED
        fused.store(value, error * size + 0x1p-23 * fabs(value), row, column);
#else
        d[row * n + column] = value, scale[row * n + column] = size;
#endif
    });
}
