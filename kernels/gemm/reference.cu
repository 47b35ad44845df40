// The product, unrounded. It shares nothing with the kernels that it checks, and is itself tested against float64 NumPy.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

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

// A block of 16 x 16 threads computes 64 x 64 elements. An epilogue is told that each sum is good to `error`.
extern "C" __global__ void gemm_reference(Operand a, Operand b, float* d, long long m, long long n, long long k, double error
#ifdef FUSED
                                          , const kc::fused::Reference fused
#endif
) {
    __shared__ float a_tile[64][17], b_tile[64][17];
    const long long across = (n + 63) / 64, tiles = (m + 63) / 64 * across, layer = blockIdx.x / tiles;
    const long long row = blockIdx.x % tiles / across * 64, column = blockIdx.x % across * 64;
    const int x = threadIdx.x, y = threadIdx.y;

    Sum sums[4][4] = {};
    for (long long first = 0; first < k; first += 16) {
        for (int i = y; i < 64; i += 16) {
            a_tile[i][x] = row + i < m && first + x < k ? a.at(layer, row + i, first + x) : 0;
            b_tile[i][x] = column + i < n && first + x < k ? b.at(layer, column + i, first + x) : 0;
        }
        __syncthreads();
        for (int step = 0; step < 16; ++step)
            for (int i = 0; i < 4; ++i)
                for (int j = 0; j < 4; ++j) sums[i][j] += Sum(a_tile[16 * i + y][step]) * b_tile[16 * j + x][step];
        __syncthreads();
    }
    for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j)
            if (row + 16 * i + y < m && column + 16 * j + x < n) {
#ifdef FUSED
                fused.store(sums[i][j], error, row + 16 * i + y, column + 16 * j + x, layer);
#else
                d[(layer * m + row + 16 * i + y) * n + column + 16 * j + x] = sums[i][j];
#endif
            }
}
