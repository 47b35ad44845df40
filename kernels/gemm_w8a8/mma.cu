// D = A * B^T with a scale for each row of A and of B: in int8 for sm80 and later, and in e4m3 for sm89 and later.
#include "fused/epilogue.cuh"
#include "gemm/row_scales.cuh"
#include "workspace_reduce.cuh"

using Element = kc::q_dtype;
using Sum = kc::conditional_t<kc::is_same<Element, kc::i8>, int, float>;
using FourSums = kc::conditional_t<kc::is_same<Sum, int>, int4, float4>;
#include "gemm/mma_block.cuh"

// Turns a warp's sums into D's values. `row` and `column` are the warp's first in D.
static KC_DEVICE void apply_scales(const Sum (&sums)[FRAGMENTS_M * FRAGMENTS_N][4], float (&values)[FRAGMENTS_M * FRAGMENTS_N][4],
                                   const gemm::RowScales<dtype>& scales, int row, int column) {
#pragma unroll
    for (int right = 0; right < 2 * FRAGMENTS_N; ++right) {
        const int channel = column + right / 2 * 8 + lane_id() % 4 * 2 + right % 2;
#pragma unroll
        for (int down = 0; down < 2 * FRAGMENTS_M; ++down) {
            const int token = row + 8 * down + lane_id() / 4, fragment = down / 2 * FRAGMENTS_N + right / 2, i = down % 2 * 2 + right % 2;
            Sum sum = sums[fragment][i];
            if (zero_points) sum = gemm::without_zero_point(sum, scales.token_zero(token), scales.channel_sum(channel));
            values[fragment][i] = gemm::scaled(sum, scales.token_scale(token), scales.channel(channel));
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
gemm_w8a8_mma(gemm::BatchedMatrix<const Element> a, gemm::BatchedMatrix<const Element> b, gemm::BatchedMatrix<dtype> d,
              gemm::RowScales<dtype> scales, int k, FourSums* parts, u32* arrivals KC_AND_EPILOGUE) {
    const TileIndex tile = Raster<TILE_M, TILE_N>(scales.m, scales.n, true)[blockIdx.x];
    const Span k_tiles = split_range(ceil_div(k, TILE_K), blockIdx.y, gridDim.y);
    const int row = warp_id() / WARPS_N * WARP_M, column = warp_id() % WARPS_N * WARP_N;
    const int d_row = tile.m * TILE_M + row, d_column = tile.n * TILE_N + column;
    const A a_rows(a, 0, tile.m * TILE_M, scales.m);
    const B b_rows(b, 0, tile.n * TILE_N, scales.n);
    const auto prefetch = [&] { KC_EPILOGUE.prefetch(d_row, d_column, WARP_M, WARP_N); };
    multiply_tile(a_rows, b_rows, k_tiles, min(k, k_tiles.end * TILE_K), row, column, prefetch, [&](auto& sums) {
        if (gridDim.y > 1) {
            FourSums* tile_parts = parts + u64(blockIdx.x) * gridDim.y * (TILE_M * TILE_N / 4);
            if (!reduce_over_workspace<THREADS>(sums, tile_parts, arrivals + blockIdx.x, blockIdx.y, gridDim.y)) return;
        }
        float values[FRAGMENTS_M * FRAGMENTS_N][4];
        apply_scales(sums, values, scales, d_row, d_column);
        write_tile(values, KC_EPILOGUE, d, 0, d_row, d_column, scales.m, scales.n);
    });
}
