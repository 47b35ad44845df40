// One GEMM of an expert layer for sm80 and later: a cp.async ring of gathered tokens and of weights, which are the A operand
// of mma.sync. A block computes one tile. The grid has room for the worst routing, and blocks with no tile leave at once.
#include "output.cuh"
#include "pdl.cuh"
#include "sm80/quantized_step.cuh"

using namespace kc;
using namespace kc::moe;

constexpr int THREADS = MATH_WARPS * WARP, FRAGMENTS = TILE_M / 8;
constexpr int ROWS_AT_ONCE = THREADS / 8;  // eight threads copy 128 bytes of a row

// A thread's part in copying the tile's stages, one after another.
struct Loader {
    static constexpr int TOKENS = ceil_div(TILE_M, ROWS_AT_ONCE), WEIGHTS = PACKED ? PANELS : TILE_N / ROWS_AT_ONCE;
    const Gemm& gemm;
    const u8 *tokens[TOKENS], *weights[WEIGHTS];  // null past the last
    int k_tile = 0;

    KC_DEVICE Loader(const Layer& layer, const Work& work) : gemm(gemm_of(layer, work)) {
#pragma unroll
        for (int i = 0; i < TOKENS; ++i) {
            const int token = i * ROWS_AT_ONCE + threadIdx.x / 8, position = work.position + token;
            tokens[i] = token >= work.count ? nullptr : gemm.x + (work.is_down ? position : slot_at(layer, position) / layer.routing.top_k) * gemm.x_stride;
        }
#pragma unroll
        for (int i = 0; i < WEIGHTS; ++i) {
            const WeightRow at(gemm, work.is_gated(), work.first, i * ROWS_AT_ONCE + threadIdx.x / 8);
            const u8* row = gemm.weights + work.expert * gemm.expert_stride + at.row * gemm.row_stride;
            weights[i] = PACKED ? panel_of(gemm, work, work.first, i) : at.column < gemm.n ? row : nullptr;
        }
    }

    KC_DEVICE void load_next(u32 stage) {
        if (k_tile * TILE_K < gemm.k) {
#pragma unroll
            for (int i = 0; i < BOXES * TOKENS; ++i) copy_row(stage + i / TOKENS * BOX_BYTES, i % TOKENS, tokens[i % TOKENS], i / TOKENS);
            const u32 bytes = block_bytes(gemm.packing);
#pragma unroll
            for (int i = 0; i < WEIGHTS; ++i) {
                if constexpr (PACKED) {
#pragma unroll 1
                    for (u32 offset = 16 * threadIdx.x; offset < bytes; offset += 16 * THREADS)
                        copy_async(stage + X_BYTES + i * bytes + offset, weights[i] + k_tile * bytes + offset, true);
                } else {
                    copy_row(stage + X_BYTES, i, weights[i], 0);
                }
            }
            ++k_tile;
        }
        commit_copies();
    }

    KC_DEVICE void copy_row(u32 destination, int pass, const u8* row, int box) const {
        const int column = k_tile * TILE_K + box * BOX_K + threadIdx.x % 8 * 8;
        if (row) copy_async(destination + swizzle<128>(pass * ROWS_AT_ONCE * 128 + 16 * threadIdx.x), row + (column < gemm.k ? 2 * column : 0), column < gemm.k);
    }
};

static KC_DEVICE void multiply_dense(float (&acc)[SLABS * FRAGMENTS][4], u32 stage, int warp) {
    const int lane = lane_id();
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
        u32 a[SLABS][2][4];
#pragma unroll
        for (int i = 0; i < 2 * SLABS; ++i) {
            const int row = (warp / 4 * SLABS + i / 2) * 64 + warp % 4 * 16 + lane % 16;
            load_matrices(a[i / 2][i % 2], stage + X_BYTES + swizzle<128>(row * 128 + (step + i % 2) * 32 + lane / 16 * 16));
        }
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
            u32 b[4];  // 8 tokens, for both steps
            load_matrices(b, stage + swizzle<128>((8 * j + lane % 8) * 128 + step * 32 + lane / 8 * 16));
#pragma unroll
            for (int i = 0; i < 2 * SLABS; ++i)
                mma<Element>(acc[i % SLABS * FRAGMENTS + j], a[i % SLABS][i / SLABS], b[i / SLABS * 2], b[i / SLABS * 2 + 1]);
        }
    }
}

// Shared memory has the stages, which the staging reuses, and then the token table.
extern "C" __global__ void __launch_bounds__(THREADS) moe_mma(const __grid_constant__ Layer layer, bool is_down, u32 stage_bytes) {
    wait_for_previous_kernel();
    allow_next_kernel();
    const int row_tile = blockIdx.x / spans_along(layer, is_down), warp = warp_id();
    if (row_tile >= *layer.sorted.tile_count) return;
    const Work work = work_of(layer, is_down, blockIdx.x, layer.sorted.tiles[row_tile]);
    const Gemm& gemm = gemm_of(layer, work);
    const TokenTable tokens{shared_base() + shared_bytes() - TokenTable::BYTES};
    if (threadIdx.x < work.count) tokens.fill(layer, work, threadIdx.x, slot_at(layer, work.position + threadIdx.x));
    const RowFactors factors(layer, work, work.first, warp);
    Loader loader(layer, work);

    u32 reading = shared_base(), writing = reading;
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; ++i, writing += stage_bytes) loader.load_next(writing);
    const u32 last = writing;
    float acc[SLABS * FRAGMENTS][4] = {};
    for (int k = 0; k < gemm.k; k += TILE_K) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        loader.load_next(writing);
        if constexpr (PACKED) {
            with_fragment(gemm.packing, [&](auto fragment) {
                multiply_packed_block<Element, typename decltype(fragment)::type, SLABS>(acc, reading, block_bytes(gemm.packing), gemm.packing, warp);
            });
        } else {
            multiply_dense(acc, reading, warp);
        }
        writing = reading;
        reading = reading == last ? shared_base() : reading + stage_bytes;
    }
    __syncthreads();
    TileWriter{layer, shared_base(), warp}.write(reinterpret_cast<const float (&)[SLABS][COUNT]>(acc), work, work.first, factors, tokens);
}
