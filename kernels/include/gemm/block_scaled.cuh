// FP8 with a scale for each 1 x 128 of A and each 128 x 128 of B: loading the scales, and the loop over K.
#pragma once
#include "../sm80/cp_async.cuh"
#include "schedule.cuh"

namespace kc::gemm {

// Any strides will do, since a warp copies the scales one word at a time.
struct Scales {
    const float* data;
    i64 layer_stride, row_stride, k_stride;

    KC_DEVICE const float* at(int layer, int row, int k_tile) const {
        return data + layer * layer_stride + row * row_stride + k_tile * k_stride;
    }
};

// By one warp. A stage gets the scales of its rows of A, and then one for each granule of B.
template <class Schedule>
KC_DEVICE void load_scales(Schedule schedule, Ring ring, Span k_tiles, const Scales& a, const Scales& b, int n) {
    const int lane = lane_id();
    for (Tile tile; schedule.next(tile);) {
        const int b_row = tile.n + lane * GRANULE, a_rows_left = tile.m_end - tile.m - lane;
        const float* a_scale = a.at(tile.layer, tile.m + lane, k_tiles.begin);
        const float* b_scale = b.at(tile.group, b_row / SCALE_BLOCK, k_tiles.begin);
        for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile, ring.advance()) {
            const Mbarrier filled = ring.acquire();
            const u32 destination = shared_base() + SCALE_OFFSET + ring.stage * SCALE_BYTES + 4 * lane;
            const float* source = a_scale;
#pragma unroll
            for (int row = 0; row < TILE_M; row += WARP, source += WARP * a.row_stride)
                if (row + lane < TILE_M) copy_word_async(destination + 4 * row, source, row < a_rows_left);
            if (lane < GRANULES) copy_word_async(destination + 4 * TILE_M, b_scale, b_row < n);
            filled.arrive_after_copies();
            a_scale += a.k_stride, b_scale += b.k_stride;
        }
    }
    commit_copies();
    wait_for_copies<0>();
}

// The columns of one chain of wgmmas. Their sums need registers beside the totals, so the widest tile goes in halves.
constexpr int PIECE = COLUMNS > 192 ? COLUMNS / 2 : COLUMNS;

// The products of the scales for one thread's accumulators in one piece of one slab.
struct Factors {
    static constexpr int GRANULES_EACH = PIECE / GRANULE > 0 ? PIECE / GRANULE : 1;
    float2 values[SWAP ? PIECE / 8 : GRANULES_EACH];  // SWAP: a thread's two columns of each 8; else its two rows

    KC_DEVICE Factors(u32 stage, int slab_row, int first_column) {
        const u32 a = shared_base() + SCALE_OFFSET + stage * SCALE_BYTES, b = a + 4 * TILE_M;
        if constexpr (SWAP) {
            const float of_b = load_shared_float(b + 4 * (slab_row / GRANULE));
#pragma unroll
            for (int i = 0; i < PIECE / 8; ++i) {
                const float2 of_a = load_shared_float2(a + 4 * (first_column + 8 * i + lane_id() % 4 * 2));
                values[i] = {of_a.x * of_b, of_a.y * of_b};
            }
        } else {
            const u32 row = a + 4 * (slab_row + threadIdx.x / WARP % 4 * 16 + lane_id() / 4);
            const float upper = load_shared_float(row), lower = load_shared_float(row + 4 * 8);
#pragma unroll
            for (int i = 0; i < GRANULES_EACH; ++i) {
                const float of_b = load_shared_float(b + 4 * (first_column / GRANULE + i));
                values[i] = {upper * of_b, lower * of_b};
            }
        }
    }

    KC_DEVICE float operator[](int i) const {
        const float2 pair = values[SWAP ? i / 4 : i / 4 * 8 / GRANULE];
        return (SWAP ? i % 2 : i / 2 % 2) ? pair.y : pair.x;
    }
};

// The tensor cores sum 128 of K at a time, since the scales change there and their FP8 sums are not full fp32. Each sum
// is scaled into an fp32 total while the other warpgroup has the tensor cores.
KC_DEVICE void multiply_scaled(Accumulators& acc, Ring& ring, int k_tiles, int first_row) {
    KC_STATIC_ASSERT(!SCALED || (TILE_K == SCALE_BLOCK && !PINGPONG), "a stage is one block of scales, for both consumers");
    KC_STATIC_ASSERT(!SCALED || SWAP || PIECE % GRANULE == 0, "a piece is whole granules");
#pragma unroll
    for (int i = 0; i < SLABS * COLUMNS / 2; ++i) acc[i / (COLUMNS / 2)][i % (COLUMNS / 2)] = 0;
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring.advance()) {
        const Operands operands(ring.stage, first_row);
        ring.wait();
#pragma unroll
        for (int part = 0; part < SLABS * COLUMNS / PIECE; ++part) {
            const int slab = part * PIECE / COLUMNS, column = part * PIECE % COLUMNS;
            float sums[PIECE / 2];
            wgmma_fence();
#pragma unroll
            for (int offset = 0; offset < 128; offset += WGMMA_K_BYTES)
                wgmma<Input>(sums, operands.rows.at(offset + slab * WGMMA_ROWS * 128), operands.columns.at(offset + column * 128),
                             offset > 0);
            wgmma_commit();
            const Factors factors(ring.stage, first_row + slab * WGMMA_ROWS, column);
            wgmma_wait<0>();
            pin(sums);
            if (part == SLABS * COLUMNS / PIECE - 1) ring.release(ring.stage);
#pragma unroll
            for (int i = 0; i < PIECE / 2; ++i) acc[slab][column / 2 + i] += sums[i] * factors[i];
            pin(acc[slab]);  // or the compiler may put these off, and need a second set of sums
        }
    }
}

}  // namespace kc::gemm
