// A W8A8 tile's scales, which one warp brings to shared memory while the consumers are in the tile's main loop.
#pragma once
#include "schedule.cuh"

namespace kc::gemm {

#ifdef q_dtype

// Each thread keeps its own copy, which is its position in the ring. Each team of consumers has one slot of it.
struct TileScales {
    struct alignas(16) Slot {
        float2 channels[TILE_N];
        float token_scales[TILE_M];
        int channel_sums[TILE_N], token_zeros[TILE_M];  // a slot ends before these unless there are zero points
    };

    Pipeline<SCALE_SLOTS> ring{shared_base() + SCALE_OFFSET + SCALE_SLOTS * SCALE_SLOT_BYTES};

    KC_DEVICE void init() const { ring.init(TEAM_WARPS, WARP - 1); }

    // Moves past the slot of the other team's tile.
    KC_DEVICE void skip() { ring.advance(); }

    KC_DEVICE Slot& slot() const {
        return *static_cast<Slot*>(__cvta_shared_to_generic(shared_base() + SCALE_OFFSET + ring.stage * SCALE_SLOT_BYTES));
    }

    // The loading warp's loop. The loads of a pass go out together, since a short K leaves little time to hide them.
    template <class Schedule>
    KC_DEVICE void load(Schedule schedule, const RowScales<Output>& scales) {
        for (Tile tile; schedule.next(tile); ring.advance()) {
            const Mbarrier filled = ring.acquire();
#pragma unroll 1
            for (int first = lane_id(); first < max(TILE_M, TILE_N); first += 2 * WARP) {
                float2 channels[2];
                float token_scales[2];
                int channel_sums[2], token_zeros[2];
#pragma unroll
                for (int i = 0, row = first; i < 2; ++i, row += WARP) {
                    token_scales[i] = scales.token_scale(tile.m + row), channels[i] = scales.channel(tile.n + row);
                    if (HAS_ZERO_POINTS) token_zeros[i] = scales.token_zero(tile.m + row), channel_sums[i] = scales.channel_sum(tile.n + row);
                }
#pragma unroll
                for (int i = 0, row = first; i < 2; ++i, row += WARP) {
                    if (row < TILE_M) slot().token_scales[row] = token_scales[i];
                    if (row < TILE_N) slot().channels[row] = channels[i];
                    if (HAS_ZERO_POINTS && row < TILE_M) slot().token_zeros[row] = token_zeros[i];
                    if (HAS_ZERO_POINTS && row < TILE_N) slot().channel_sums[row] = channel_sums[i];
                }
            }
            filled.arrive();
        }
    }

    // Frees the slot of a tile that another block will finish.
    KC_DEVICE void discard() { ring.wait(), __syncwarp(), ring.release(ring.stage), ring.advance(); }

    // Turns a consumer warp's sums into D's values, and frees the slot. `first_row` is the warp's, within the tile.
    template <int COUNT>
    KC_DEVICE void apply(const Sum (&sums)[SLABS][COUNT], float (&values)[SLABS][COUNT], int first_row) {
        ring.wait();
        const Slot& of = slot();
        const u32 down = first_row + lane_id() / 4, right = lane_id() % 4 * 2;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab) {
                const int row = slab * WGMMA_ROWS + i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
                const auto token = [&](const auto* vector) { return SWAP ? (vector + right)[column] : (vector + down)[row]; };
                const auto channel = [&](const auto* vector) { return SWAP ? (vector + down)[row] : (vector + right)[column]; };
                Sum sum = sums[slab][i];
                if (HAS_ZERO_POINTS) sum = without_zero_point(sum, token(of.token_zeros), channel(of.channel_sums));
                values[slab][i] = scaled(sum, token(of.token_scales), channel(of.channels));
            }
        }
        __syncwarp();
        ring.release(ring.stage), ring.advance();
    }
};

#else

// The other GEMMs have none.
struct TileScales {
    KC_DEVICE void init() const {}
    KC_DEVICE void skip() {}
    KC_DEVICE void discard() {}
    template <class Schedule>
    KC_DEVICE void load(Schedule, const RowScales<Output>&) {}
    KC_DEVICE void apply(const void*, void*, int) {}
};

#endif

}  // namespace kc::gemm
