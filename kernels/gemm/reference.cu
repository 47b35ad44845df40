// The product in fp32, unrounded. It shares nothing with the kernels that it checks, and is itself tested against
// float64 NumPy.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#ifdef FUSED
#include "fused/reference.cuh"
#endif

#ifdef dtype_bf16
using Element = __nv_bfloat16;
#else
using Element = __half;
#endif

// A block of 16 x 16 threads computes 64 x 64 elements.
extern "C" __global__ void gemm_reference(const Element* a, const Element* b, float* d, long long m, long long n, long long k
#ifdef FUSED
                                          , const kc::fused::Reference fused
#endif
) {
    __shared__ float a_tile[64][17], b_tile[64][17];
    const long long across = (n + 63) / 64, row = blockIdx.x / across * 64, column = blockIdx.x % across * 64;
    const int x = threadIdx.x, y = threadIdx.y;

    float sums[4][4] = {};
    for (long long first = 0; first < k; first += 16) {
        for (int i = y; i < 64; i += 16) {
            a_tile[i][x] = row + i < m && first + x < k ? float(a[(row + i) * k + first + x]) : 0;
            b_tile[i][x] = column + i < n && first + x < k ? float(b[(column + i) * k + first + x]) : 0;
        }
        __syncthreads();
        for (int step = 0; step < 16; ++step)
            for (int i = 0; i < 4; ++i)
                for (int j = 0; j < 4; ++j) sums[i][j] += a_tile[16 * i + y][step] * b_tile[16 * j + x][step];
        __syncthreads();
    }
    for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j)
            if (row + 16 * i + y < m && column + 16 * j + x < n) {
#ifdef FUSED
                // The manifest's tolerance for a sum, whose root mean square is sqrt(k) for the tuner's inputs.
                fused.store(sums[i][j], 0.0005 * (1 + k / 16384.0) * sqrt(double(k)), row + 16 * i + y, column + 16 * j + x);
#else
                d[(row + 16 * i + y) * n + column + 16 * j + x] = sums[i][j];
#endif
            }
}
