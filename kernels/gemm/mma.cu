// D = A * B^T for sm80 and later, in bf16, fp16 or tf32 on the tensor cores, or in fp32 on the CUDA cores.
#include "fused/epilogue.cuh"
#include "numeric.cuh"
#include "workspace_reduce.cuh"

using Element = kc::dtype;
using Sum = float;
#include "gemm/mma_block.cuh"

#if EXACT
#define gemm_mma gemm_ffma  // so that a profile shows which units multiply
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
gemm_mma(gemm::BatchedMatrix<const Element> a, gemm::BatchedMatrix<const Element> b, gemm::BatchedMatrix<Element> d, int m, int n, int k,
         float4* parts, u32* arrivals KC_AND_EPILOGUE) {
    const Raster<TILE_M, TILE_N> raster(m, n, true);
    const TileIndex tile = raster[blockIdx.x % raster.count()];
    const int batch_index = blockIdx.x / raster.count();
    const Span k_tiles = split_range(ceil_div(k, TILE_K), blockIdx.y, gridDim.y);
    const int k_end = min(k, k_tiles.end * TILE_K);
    const int row = warp_id() / WARPS_N * WARP_M, column = warp_id() % WARPS_N * WARP_N;
    const A a_rows(a, batch_index, tile.m * TILE_M, m);
    const B b_rows(b, batch_index, tile.n * TILE_N, n);
    const auto prefetch = [&] { KC_EPILOGUE.prefetch(tile.m * TILE_M + row, tile.n * TILE_N + column, WARP_M, WARP_N, batch_index); };
    multiply_tile(a_rows, b_rows, k_tiles, k_end, row, column, prefetch, [&](auto& acc) {
        if (gridDim.y > 1) {
            float4* tile_parts = parts + u64(blockIdx.x) * gridDim.y * (TILE_M * TILE_N / 4);
            if (!reduce_over_workspace<THREADS>(acc, tile_parts, arrivals + blockIdx.x, blockIdx.y, gridDim.y)) return;
        }
        write_tile(acc, KC_EPILOGUE, d, batch_index, tile.m * TILE_M + row, tile.n * TILE_N + column, m, n);
    });
}
