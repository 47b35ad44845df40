// The product, unrounded. It shares nothing with the kernels that it checks, and is itself tested against float64 NumPy.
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
    long long layer_stride, row_stride, k_stride;

    float at(long long layer, long long row, long long k) const { return data[layer * layer_stride + row * row_stride + k * k_stride]; }
};

// An epilogue is told that each sum is good to `error`.
extern "C" __global__ void gemm_reference(Operand a, Operand b, float* d, long long m, long long n, long long k, double error
#ifdef FUSED
                                          , const kc::fused::Reference fused
#endif
) {
    const long long tiles = (m + 63) / 64 * ((n + 63) / 64), layer = blockIdx.x / tiles;
    kc::ReferenceTile<Sum> tile(blockIdx.x % tiles, m, n);
    tile.multiply(k, [&](auto row, auto at) { return a.at(layer, row, at); }, [&](auto column, auto at) { return b.at(layer, column, at); });
    tile.each([&](auto row, auto column, Sum sum, float) {
#ifdef FUSED
        fused.store(sum, error, row, column, layer);
#else
        d[(layer * m + row) * n + column] = sum;
#endif
    });
}
