// The GEMM's reference: the product, unrounded. It shares nothing with the kernels that it checks, and is itself tested
// against float64 NumPy.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "reference_tile.cuh"
#ifdef FUSED
#include "fused/reference.cuh"
#endif

#if defined(dtype_bf16)
using Element = __nv_bfloat16;
#elif defined(dtype_f16)
using Element = __half;
#else
using Element = float;
#endif

#ifdef dtype_f32
using Sum = double;
#else
using Sum = float;
#endif

struct Operand {
    const Element* data;
    long long batch_stride, row_stride, column_stride;

    float at(long long batch_index, long long row, long long k) const {
        return data[batch_index * batch_stride + row * row_stride + k * column_stride];
    }
};

// An epilogue is told that each sum is good to `error`.
extern "C" __global__ void gemm_reference(Operand a, Operand b, float* d, long long m, long long n, long long k, double error
#ifdef FUSED
                                          , const kc::fused::Reference fused
#endif
) {
#ifdef FUSED_GATED
    n /= 2;
#endif
    const long long tiles = (m + 63) / 64 * ((n + 63) / 64), batch_index = blockIdx.x / tiles;
    kc::ReferenceTile<Sum> tile(blockIdx.x % tiles, m, n);
    const auto of_a = [&](auto row, auto at) { return a.at(batch_index, row, at); };
#ifdef FUSED_GATED
    fused.store_gated(tile, k, of_a, [&](int half, auto column, auto at) { return b.at(batch_index, half * n + column, at); },
                      [&](int, auto, Sum sum, float) { return fused.around(sum, error); }, batch_index);
#else
    tile.multiply(k, of_a, [&](auto column, auto at) { return b.at(batch_index, column, at); });
    tile.each([&](auto row, auto column, Sum sum, float) {
#ifdef FUSED
        fused.store(sum, error, row, column, batch_index);
#else
        d[(batch_index * m + row) * n + column] = sum;
#endif
    });
#endif
}
