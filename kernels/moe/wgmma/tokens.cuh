// The warps that load a tile's tokens. TMA cannot gather rows, so they use cp.async: eight lanes copy 128 bytes of a row.
// Rows past the tile's last may hold anything, since a token's sums depend on no other's.
#pragma once
#include "block.cuh"

namespace kc::moe {

struct TokenLoader {
    // The warps take groups of 8 tokens in turn.
    static constexpr int GROUPS = ceil_div(TILE_M / 8, LOADERS);
    const Layer& layer;
    Ring ring;
    int warp;
    u32 rows[2 * GROUPS];  // in units of 16 bytes

    // Returns the token in the tile that is the warp's `index`th.
    KC_DEVICE int token(int index) const { return (index / 8 * LOADERS + warp) * 8 + index % 8; }

    KC_DEVICE void find_rows(const Work& work, TokenTable table) {
        const u32 stride = gemm_of(layer, work).x_stride / 16;
        int slots[ceil_div(GROUPS, 4)];
#pragma unroll
        for (int i = 0; 4 * i < GROUPS; ++i) slots[i] = slot_at(layer, work.position + min(token(WARP * i + lane_id()), work.count - 1));
#pragma unroll
        for (int i = 0; 4 * i < GROUPS; ++i) {
            const int own = token(WARP * i + lane_id());
            if (own < work.count) table.fill(layer, work, own, slots[i]);
            const u32 row = (work.is_down ? work.position + min(own, work.count - 1) : u32(slots[i]) / layer.routing.top_k) * stride;
#pragma unroll
            for (int j = 0; j < 8 && 8 * i + j < 2 * GROUPS; ++j) rows[8 * i + j] = __shfl_sync(~0u, row, 4 * j + lane_id() / 8);
        }
    }

    KC_DEVICE void load(const Work& work, int tile) {
        const Gemm& gemm = gemm_of(layer, work);
        const int lane = lane_id(), row_bytes = gemm.k * sizeof(Input), left = __shfl_sync(~0u, work.count - token(0), 0);
        const float* scale = nullptr;
        if constexpr (FP8) {
            const WeightRow at(gemm, work.is_gated(), tile, 8 * lane);
            if (warp == 0 && !layer.per_channel && lane < TILE_N / 8 && at.column < gemm.n)
                scale = gemm.scales + work.expert * gemm.scales_expert + at.row / 128 * gemm.scales_row;
        }
#pragma unroll 1
        for (int k_byte = 0; k_byte < row_bytes; k_byte += BOXES * 128, ring.advance()) {
            const Mbarrier filled = ring.acquire();
            const u32 stage = shared_base() + ring.offset();
            u32 places[2];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                places[half] = stage + swizzle<128>((8 * warp + 4 * half + lane / 8) * 128 + lane % 8 * 16);
                asm volatile("" : "+r"(places[half]));  // or it is worked out again for each copy
            }
#pragma unroll
            for (int box = 0; box < BOXES; ++box) {
                const int byte = k_byte + box * 128 + lane % 8 * 16;
                const bool is_inside = byte < row_bytes;
                const uint4* source = reinterpret_cast<const uint4*>(gemm.x + (is_inside ? byte : 0));
                int limit = is_inside ? left - lane / 8 : 0;
                asm volatile("" : "+r"(limit));
#pragma unroll
                for (int group = 0; group < GROUPS; ++group) {
                    if (group % 4 == 0 && group * LOADERS * 8 >= left) break;  // a branch for every group would take longer
                    if ((group + 1) * LOADERS * 8 > TILE_M && token(8 * group) >= TILE_M) break;
#pragma unroll
                    for (int half = 0; half < 2; ++half)
                        copy_async(places[half] + box * BOX_BYTES + group * LOADERS * 1024, source + rows[2 * group + half],
                                   group * LOADERS * 8 + 4 * half < limit);
                }
            }
            if constexpr (FP8) {
                if (warp == 0) copy_word_async(stage + WEIGHT_SCALES + 4 * lane, scale ? scale + k_byte / 128 * gemm.scales_k : gemm.scales, scale);
                if (work.is_down && warp == LOADERS - 1) load_token_scales(stage, work.row_tile, k_byte / CHAIN_K);
            }
            filled.arrive_after_copies();
        }
    }

    // A chain that lies past K gets scales of zero.
    KC_DEVICE void load_token_scales(u32 stage, int row_tile, int first_chain) const {
        const int chains = ceil_div(layer.down.k, CHAIN_K);
        const float* scales = layer.h_scales + (i64(row_tile) * chains + first_chain) * TILE_M;
#pragma unroll
        for (int first = 0; first < CHAINS * TILE_M; first += 4 * WARP) {
            const int index = first + 4 * lane_id();
            const bool exists = first_chain + index / TILE_M < chains;
            if (index < CHAINS * TILE_M) copy_async(stage + TOKEN_SCALES + 4 * index, scales + (exists ? index : 0), exists);
        }
    }
};

KC_DEVICE void load_tokens(const Layer& layer, const SharedMemory& shared, Counters counters, int warp) {
    TokenLoader loader{layer, shared.ring(), warp};
    shared.each_work([&](const Work work, const Queue& queue) {
        loader.find_rows(work, shared.tokens(queue.stage));
        __syncwarp();
        if (lane_id() == 0) shared.table_written(queue.stage).arrive();
        if (work.is_down && lane_id() == 0) counters.wait(work);
        __syncwarp();
        for (int tile = work.first; tile < work.end; ++tile) loader.load(work, tile);
    });
    commit_copies();
    wait_for_copies<0>();
}

}  // namespace kc::moe
