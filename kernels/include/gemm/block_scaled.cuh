// FP8 with a scale for each 1 x 128 of A and each 128 x 128 of B: loading the scales, and the loop over K.
#pragma once
#include "../sm80/cp_async.cuh"
#include "schedule.cuh"

namespace kc::gemm {

// Loads the scales, on one warp and a word at a time, so that any strides will do. A stage gets the scales of its rows
// of A, and then one for each granule of B.
template <class Schedule>
KC_DEVICE void load_scales(Schedule schedule, Ring ring, Span k_tiles, const Scales& a, const Scales& b, int n) {
    const int lane = lane_id();
    for (Tile tile; schedule.next(tile);) {
        if constexpr (STREAM_K) k_tiles = schedule.piece.steps;
#ifdef FUSED_GATED
        const int b_row = TileB::source_row(tile.n, lane * GRANULE, n / 2);
#else
        const int b_row = tile.n + lane * GRANULE;
#endif
        const int a_rows_left = tile.m_end - tile.m - lane;
        const float* a_scale = a.at(tile.batch_index, tile.m + lane, k_tiles.begin);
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
            a_scale += a.column_stride, b_scale += b.column_stride;
        }
    }
    commit_copies();
    wait_for_copies<0>();
}

// A stage's scales, for one thread's accumulators.
template <int WIDTH>
struct ScaleFragment {
    static constexpr int OF_A = SWAP ? WIDTH / 4 : 2 * SLABS, OF_B = SWAP ? HALVES * SLABS : ceil_div(WIDTH, GRANULE);
    float a[OF_A];  // its two rows of each slab or, if SWAP, its two columns of each 8
    float b[OF_B];

    KC_DEVICE void read(u32 stage, int first_row) {
        const u32 of_a = shared_base() + SCALE_OFFSET + stage * SCALE_BYTES, of_b = of_a + 4 * TILE_M;
#pragma unroll
        for (int i = 0; i < OF_A; i += 2) {
            if constexpr (SWAP) {
                const float2 pair = load_shared_float2(of_a + 4 * (4 * i + lane_id() % 4 * 2));
                a[i] = pair.x, a[i + 1] = pair.y;
            } else {
                const u32 row = of_a + 4 * (first_row + i / 2 * WGMMA_ROWS + threadIdx.x / WARP % 4 * 16 + lane_id() / 4);
                a[i] = load_shared_float(row), a[i + 1] = load_shared_float(row + 4 * 8);
            }
        }
        if constexpr (SWAP && HALVES == 2) {  // a thread's two rows of a slab are of the gate and of the up
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab) {
                const float2 pair = load_shared_float2(of_b + 4 * ((first_row + slab * WGMMA_ROWS + threadIdx.x / WARP % 4 * 16) / GRANULE));
                b[2 * slab] = pair.x, b[2 * slab + 1] = pair.y;
            }
        } else {
#pragma unroll
            for (int i = 0; i < OF_B; ++i) b[i] = load_shared_float(of_b + 4 * (SWAP ? (first_row + i * WGMMA_ROWS) / GRANULE : i));
        }
    }

    KC_DEVICE float of(int slab, int i) const {
        return SWAP ? a[i / 4 * 2 + i % 2] * b[HALVES * slab + i / 2 % HALVES] : a[2 * slab + i / 2 % 2] * b[i / 4 * 8 / GRANULE];
    }
};

// The tensor cores sum 128 of K at a time, since the scales change there and their FP8 sums are not full fp32. Each sum
// is scaled into an fp32 total while the other warpgroup has the tensor cores. `started` is called once they have work.
template <int COUNT, class Started>
KC_DEVICE void multiply_scaled(float (&acc)[SLABS][COUNT], Ring& ring, int k_tiles, int first_row, Started started) {
    // The columns of one chain of wgmmas. Their sums need registers beside the totals, so the widest tile goes in halves.
    constexpr int WIDTH = 2 * COUNT, PIECE = WIDTH > 192 ? WIDTH / 2 : WIDTH, PARTS = SLABS * WIDTH / PIECE;
    KC_STATIC_ASSERT(!PINGPONG, "both consumers share each tile");
    // Whatever lies between one chain and the next leaves the tensor cores idle, so a stage's barrier is tested, and its
    // scales are read, while the stage before is finished.
    bool is_filled = false;
    ScaleFragment<WIDTH> next_scales;
    const auto add_stage = [&](bool is_first) {
        const u32 stage = ring.stage;
        const Operands operands(stage, first_row);
        if (!is_filled) ring.wait(), next_scales.read(stage, first_row);
        const ScaleFragment<WIDTH> factors = next_scales;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const int slab = part * PIECE / WIDTH, column = part * PIECE % WIDTH;
            float sums[PIECE / 2];
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < STEPS; ++step)
                wgmma<Input>(sums, operands.rows.at(slab * WGMMA_ROWS, step), operands.columns.at(column, step), step > 0);
            wgmma_commit();
            if (is_first && part == 0) started();
            if (part == PARTS - 1) ring.advance(), is_filled = ring.is_filled();
            wgmma_wait<0>();
            fence_registers(sums);
            if (part == PARTS - 1) {
                ring.release(stage);
                next_scales.read(is_filled ? ring.stage : stage, first_row);  // reads that did not depend on the test could overtake it
            }
#pragma unroll
            for (int i = 0; i < PIECE / 2; ++i) {
                float& total = acc[slab][column / 2 + i];
                const float factor = factors.of(slab, column / 2 + i);
                total = is_first ? sums[i] * factor : total + sums[i] * factor;
            }
            fence_registers(acc[slab]);  // or the compiler may put these off, and need a second set of sums
        }
    };
    add_stage(true);
#pragma unroll 1
    for (int k_tile = 1; k_tile < k_tiles; ++k_tile) add_stage(false);
}

}  // namespace kc::gemm
