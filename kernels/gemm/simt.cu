// D = A * B^T with no tensor cores and no demands on sizes, strides or alignment. It builds for CUDA and HIP.
#include "fused/epilogue.cuh"
#include "numeric.cuh"
#include "scheduler.cuh"

using namespace kc;
using Element = dtype;

constexpr int SIDE = 16, THREADS = SIDE * SIDE, TILE_K = 32;
constexpr int EACH_M = TILE_M / SIDE, EACH_N = TILE_N / SIDE;

// With K outermost, and rows padded so that neither these writes nor the reads meet in a bank.
template <int ROWS>
static KC_DEVICE void load_tile(float (&tile)[TILE_K][ROWS + 1], const Element* matrix, i64 stride, int rows, int columns) {
#pragma unroll
    for (int pass = 0; pass < ROWS * TILE_K / THREADS; ++pass) {
        const int row = (pass * THREADS + threadIdx.x) / TILE_K, column = threadIdx.x % TILE_K;
        tile[column][row] = row < rows && column < columns ? to_float(matrix[row * stride + column]) : 0;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
gemm_simt(const Element* a, const Element* b, Element* d, int m, int n, int k, i64 a_stride, i64 b_stride, i64 d_stride
          KC_AND_EPILOGUE) {
    __shared__ float a_tile[TILE_K][TILE_M + 1], b_tile[TILE_K][TILE_N + 1];
    const TileIndex tile = Raster<TILE_M, TILE_N>(m, n, true)[blockIdx.x];
    const int first_row = tile.m * TILE_M, first_column = tile.n * TILE_N;
    const int y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;

    float acc[EACH_M][EACH_N] = {};
    for (int left = k; left > 0; left -= TILE_K) {
        load_tile<TILE_M>(a_tile, a + first_row * a_stride + (k - left), a_stride, m - first_row, left);
        load_tile<TILE_N>(b_tile, b + first_column * b_stride + (k - left), b_stride, n - first_column, left);
        __syncthreads();
#pragma unroll 8
        for (int step = 0; step < TILE_K; ++step)
#pragma unroll
            for (int i = 0; i < EACH_M; ++i)
#pragma unroll
                for (int j = 0; j < EACH_N; ++j) acc[i][j] += a_tile[step][y + i * SIDE] * b_tile[step][x + j * SIDE];
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < EACH_M; ++i)
#pragma unroll
        for (int j = 0; j < EACH_N; ++j) acc[i][j] = KC_EPILOGUE.element(acc[i][j], first_row + y + i * SIDE, first_column + x + j * SIDE);
    if (!KC_EPILOGUE.FIRST_IS_D) return;
#pragma unroll
    for (int i = 0; i < EACH_M; ++i)
#pragma unroll
        for (int j = 0; j < EACH_N; ++j)
            if (y + i * SIDE < m - first_row && x + j * SIDE < n - first_column)
                d[(first_row + y + i * SIDE) * d_stride + first_column + x + j * SIDE] = from_float<Element>(acc[i][j]);
}
