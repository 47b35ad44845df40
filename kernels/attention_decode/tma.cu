// Decode attention on Hopper. A tile is one TMA copy, and a launch starts its first tiles towards L2 while the previous
// kernel is still running.
#include "decode.cuh"
#include "cache_map.cuh"

// With few accumulators, an SM has registers for two blocks: one of this launch, and one of the next.
constexpr int MIN_BLOCKS = ROWS * HEAD <= 1024 ? 2 : 1;

// Loads a warp's tiles by TMA. A box is all the columns of a tile, or just one if the last is padded.
struct TmaLoader {
    static constexpr int BOXES = PADDED_HEAD == HEAD ? 1 : COLUMNS;
    const Arguments& args;
    const TensorMap &k_map, &v_map;
    int warp;

    KC_DEVICE void init() const {
        if (elect_one()) {
            for (int stage = 0; stage < STAGES; ++stage) filled(stage).init(1);
            Mbarrier::publish_inits();
            if (warp == 0) k_map.prefetch_descriptor(), v_map.prefetch_descriptor();
        }
        __syncwarp();
    }

    // Prefetches the first tiles into L2. If the previous kernel then changes the lengths or the page table, only time is lost.
    KC_DEVICE void prefetch(u32 steps) const {
        auto [range, work] = find_assignment<true>(args);
        steps = min(steps, range.end - range.begin);
        PageIterator<true> pages(args, work, warp, steps);
        if (warp < HEADS) Queries::prefetch<true>(args, work.request, kv_head_of(warp));
#pragma unroll 1
        for (; steps > 0; --steps) {
            const TileAddress tile = pages.next(args, warp);
            if (tile.is_empty() || !elect_one()) continue;
#pragma unroll
            for (int box = 0; box < BOXES; ++box) prefetch_box(k_map, tile, warp, box), prefetch_box(v_map, tile, warp, box);
        }
    }

    KC_DEVICE void load(int stage, const TileAddress& tile) const {
        if (!elect_one()) return;
        if (tile.is_empty()) return filled(stage).arrive();
        filled(stage).arrive_expecting(STAGE_BYTES);
#pragma unroll
        for (int box = 0; box < BOXES; ++box) {
            const u32 keys = stage_address(warp, stage) + box * TILE * SWIZZLE;
            load_box(k_map, tile, warp, box, keys, filled(stage));
            load_box(v_map, tile, warp, box, keys + TILE_BYTES, filled(stage));
        }
    }

    KC_DEVICE void skip() const {}

    // Waits for a tile, and zeroes the values of its unused slots: a NaN among them would survive a weight of zero.
    KC_DEVICE void wait(int stage, u32 parity, int first_token, const KvRange& visible) const {
        filled(stage).wait(parity);
        if (first_token >= visible.end || (visible.has(first_token) && visible.has(first_token + TILE - 1))) return;
#pragma unroll 1
        for (u32 byte = 16 * lane_id(); byte < TILE_BYTES; byte += 16 * WARP)
            if (!visible.has(first_token + byte / SWIZZLE % TILE))
                *in_shared<uint4>(stage_address(warp, stage) + TILE_BYTES + byte) = {};
        fence();
        __syncwarp();
    }

    KC_DEVICE void fence() const { fence_async_proxy(); }

private:
    KC_DEVICE Mbarrier filled(int stage) const {
        return {shared_base() + BARRIER_OFFSET + 64 * warp + stage * Mbarrier::BYTES};
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
attention_tma(const __grid_constant__ Arguments args, Element* out, float* lse, float4* parts, u32* arrivals,
              const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map, u32 prefetched_steps) {
    TmaLoader loader{args, k_map, v_map, warp_id()};
    if (loader.warp == WARPS - 1) prefetch_page_table(args);
    loader.init();
    if (prefetched_steps) loader.prefetch(prefetched_steps);
    decode(args, Merger{args, out, lse, parts, arrivals}, loader, loader.warp);
}
