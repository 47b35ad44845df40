// D = A * B^T for sm80 and later: a cp.async ring, ldmatrix and mma.sync. A block computes one tile, or a share of its K.
#include "fused/epilogue.cuh"
#include "scheduler.cuh"
#include "shared.cuh"
#include "sm80/cp_async.cuh"
#include "sm80/mma.cuh"
#include "workspace_reduce.cuh"

using namespace kc;
using Element = dtype;

constexpr int WARPS_N = TILE_N / WARP_N, THREADS = TILE_M / WARP_M * WARPS_N * WARP;
constexpr int FRAGMENTS_M = WARP_M / 16, FRAGMENTS_N = WARP_N / 8, STEPS = TILE_K / 16;
constexpr int ROW_BYTES = TILE_K * sizeof(Element), CHUNKS = ROW_BYTES / 16, ROWS_PER_PASS = THREADS / CHUNKS;
constexpr int A_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = A_BYTES + TILE_N * ROW_BYTES;

// A thread's part in copying one operand's tiles: the same 16 bytes of every ROWS_PER_PASS-th row.
template <int ROWS>
struct Loader {
    const Element* first;
    i64 pass_stride;
    int rows_left, column;

    KC_DEVICE Loader(const Element* matrix, i64 stride, int first_row, int rows)
        : pass_stride(ROWS_PER_PASS * stride), column(threadIdx.x % CHUNKS * 8) {
        const int row = first_row + threadIdx.x / CHUNKS;
        first = matrix + row * stride + column;
        rows_left = rows - row;
    }

    // Every `parts`-th pass, so that the copies can be spread among the mma instructions.
    KC_DEVICE void load(u32 tile, int k_begin, int k_end, int part, int parts) const {
        const u32 destination = tile + swizzle<ROW_BYTES>(threadIdx.x * 16);
#pragma unroll
        for (int pass = part; pass < ceil_div(ROWS, ROWS_PER_PASS); pass += parts)
            if (ROWS % ROWS_PER_PASS == 0 || pass * ROWS_PER_PASS + threadIdx.x / CHUNKS < ROWS)
                copy_async(destination + pass * THREADS * 16, first + pass * pass_stride + k_begin,
                           pass * ROWS_PER_PASS < rows_left && k_begin + column < k_end);
    }
};

// A warp's operands for one step of 16 in K.
struct Fragments {
    u32 a[FRAGMENTS_M][4], b[FRAGMENTS_N / 2][4];

    KC_DEVICE void load(u32 stage, int row, int column, int step) {
        const int lane = lane_id();
        const u32 a_offset = swizzle<ROW_BYTES>((row + lane % 16) * ROW_BYTES + step * 32 + lane / 16 * 16);
        const u32 b_offset = swizzle<ROW_BYTES>((column + lane / 16 * 8 + lane % 8) * ROW_BYTES + step * 32 + lane / 8 % 2 * 16);
#pragma unroll
        for (int i = 0; i < FRAGMENTS_M; ++i) load_matrices(a[i], stage + a_offset + i * 16 * ROW_BYTES);
#pragma unroll
        for (int j = 0; j < FRAGMENTS_N / 2; ++j) load_matrices(b[j], stage + A_BYTES + b_offset + j * 16 * ROW_BYTES);
    }

    KC_DEVICE void multiply(float (&acc)[FRAGMENTS_M * FRAGMENTS_N][4]) const {
#pragma unroll
        for (int i = 0; i < FRAGMENTS_M; ++i)
#pragma unroll
            for (int j = 0; j < FRAGMENTS_N; ++j)
                mma<Element>(acc[i * FRAGMENTS_N + j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
gemm_mma(const Element* a, const Element* b, Element* d, int m, int n, int k, i64 a_stride, i64 b_stride, i64 d_stride,
         float4* parts, u32* arrivals KC_AND_EPILOGUE) {
    const TileIndex tile = Raster<TILE_M, TILE_N>(m, n, true)[blockIdx.x];
    const Span k_tiles = share_of(ceil_div(k, TILE_K), blockIdx.y, gridDim.y);
    const int k_end = min(k, k_tiles.end * TILE_K);
    const int row = warp_id() / WARPS_N * WARP_M, column = warp_id() % WARPS_N * WARP_N;
    const Loader<TILE_M> a_loader(a, a_stride, tile.m * TILE_M, m);
    const Loader<TILE_N> b_loader(b, b_stride, tile.n * TILE_N, n);
    const auto load = [&](u32 stage, int k_tile, int part, int parts) {
        a_loader.load(stage, k_tile * TILE_K, k_end, part, parts);
        b_loader.load(stage + A_BYTES, k_tile * TILE_K, k_end, part, parts);
    };

#pragma unroll
    for (int i = 0; i < STAGES - 1; ++i) {
        load(shared_base() + i * STAGE_BYTES, k_tiles.begin + i, 0, 1);
        commit_copies();
    }
    KC_EPILOGUE.prefetch(tile.m * TILE_M + row, tile.n * TILE_N + column, WARP_M, WARP_N);
    wait_for_copies<STAGES - 2>();
    __syncthreads();

    // Fragments are loaded a step ahead of their use, across tiles too. Meanwhile the stage before is refilled.
    float acc[FRAGMENTS_M * FRAGMENTS_N][4] = {};
    Fragments fragments[2];
    u32 reading = shared_base(), writing = reading + (STAGES - 1) * STAGE_BYTES;
    fragments[0].load(reading, row, column, 0);
    for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            if (step == STEPS - 1) {
                commit_copies();
                wait_for_copies<STAGES - 2>();
                __syncthreads();
                writing = reading;
                reading = reading == shared_base() + (STAGES - 1) * STAGE_BYTES ? shared_base() : reading + STAGE_BYTES;
            }
            fragments[(step + 1) % 2].load(reading, row, column, (step + 1) % STEPS);
            if (step < STEPS - 1) load(writing, k_tile + STAGES - 1, step, STEPS - 1);
            fragments[step % 2].multiply(acc);
        }
    }
    wait_for_copies<0>();

    if (gridDim.y > 1) {
        float4* tile_parts = parts + u64(blockIdx.x) * gridDim.y * (TILE_M * TILE_N / 4);
        if (!reduce_over_workspace<THREADS>(acc, tile_parts, arrivals + blockIdx.x, blockIdx.y, gridDim.y)) return;
    }
#pragma unroll
    for (int i = 0; i < FRAGMENTS_M; ++i)
        KC_EPILOGUE.fragment<false, 4 * FRAGMENTS_N>(acc[i * FRAGMENTS_N], tile.m * TILE_M + row + 16 * i, tile.n * TILE_N + column);
    if (!KC_EPILOGUE.FIRST_IS_D) return;
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS_M; ++i) {
        const int d_row = tile.m * TILE_M + row + 8 * i + lane_id() / 4;
#pragma unroll
        for (int j = 0; j < FRAGMENTS_N; ++j) {
            const int d_column = tile.n * TILE_N + column + 8 * j + lane_id() % 4 * 2;
            const float* pair = &acc[i / 2 * FRAGMENTS_N + j][i % 2 * 2];
            if (d_row < m && d_column < n)
                *reinterpret_cast<u32*>(d + d_row * d_stride + d_column) = pack<Element>(pair[0], pair[1]);
        }
    }
}
