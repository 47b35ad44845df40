// The loading warps. Each copies its tile of every step from the caches into the ring.
#pragma once
#include "ring.cuh"
#include "../cache_map.cuh"
#include "../widen.cuh"

// A box is one column of one tile.
struct Producer {
    const Arguments& args;
    const TensorMap &k_map, &v_map;
    int way;

    // Prefetches the first tiles into L2. If the previous kernel then changes the lengths or the page table, only time is lost.
    KC_DEVICE void prefetch(u32 steps) const {
        const auto [range, first] = find_assignment<true>(args);
        steps = min(steps, range.end - range.begin);
        PageIterator<true> pages(args, first, way, steps);
#pragma unroll 1
        for (; steps > 0; --steps) {
            const TileAddress tile = pages.next(args, way);
            if (tile.is_empty() || !elect_one()) continue;
#pragma unroll
            for (int column = 0; column < COLUMNS; ++column)
                prefetch_box(k_map, tile, way, column), prefetch_box(v_map, tile, way, column);
        }
    }

    KC_DEVICE void run() const {
        const auto [range, first] = find_assignment(args);
        u32 steps = range.end - range.begin;
        PageIterator<> pages(args, first, way, steps);
        Ring ring;
        if constexpr (NARROW) {
            const auto feed = [&](int stage) {
                copy(pages.next(args, way), stage_address(way, stage), TILE * SWIZZLE, TILE_BYTES, ring.landed(way, stage));
            };
#pragma unroll 1
            for (int stage = 0; stage < STAGES && stage < steps; ++stage) feed(stage);
#pragma unroll 1
            for (u32 stage = 0, parity = 0; steps > 0; --steps, ring.advance()) {
                ring.landed(way, stage).wait(parity);
                const Mbarrier filled = ring.acquire();
                widen_tile(stage_address(way, stage), ring.keys());
                widen_tile(stage_address(way, stage) + TILE_BYTES, ring.values());
                fence_async_proxy();
                __syncwarp();
                if (elect_one()) filled.arrive();
                if (steps > STAGES) feed(stage);
                if (++stage == STAGES) stage = 0, parity ^= 1;
            }
        } else {
#pragma unroll 1
            for (; steps > 0; --steps, ring.advance()) {
                const TileAddress tile = pages.next(args, way);
                copy(tile, ring.keys() + way * TILE * 128, COLUMN_BYTES, STEP_BYTES, ring.acquire());
            }
        }
    }

private:
    // Starts the copies of one tile. Past the end of a request nothing is copied, and the stage keeps whatever it had.
    KC_DEVICE void copy(const TileAddress& tile, u32 keys, u32 column_stride, u32 values_offset, Mbarrier done) const {
        if (elect_one()) {
            if (tile.is_empty()) {
                done.arrive();
            } else {
                done.arrive_expecting(STAGE_BYTES);
#pragma unroll
                for (int column = 0; column < COLUMNS; ++column) {
                    load_box(k_map, tile, way, column, keys + column * column_stride, done);
                    load_box(v_map, tile, way, column, keys + column * column_stride + values_offset, done);
                }
            }
        }
        __syncwarp();
    }

    // Converts an 8-bit tile to f16. Eight lanes take the same 16 bytes of eight tokens, which the swizzles spread over
    // all the banks.
    KC_DEVICE void widen_tile(u32 tile, u32 step) const {
        constexpr int PASSES = TILE_BYTES / (16 * WARP), BATCH = PASSES < 4 ? PASSES : 4;
        const int token = lane_id() % TILE, first_byte = lane_id() / TILE * 16;
#pragma unroll
        for (int first = 0; first < PASSES; first += BATCH) {
            const auto byte_of = [&](int i) { return first_byte + (first + i) * (16 * WARP / TILE); };
            uint4 narrow[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) narrow[i] = *in_shared<uint4>(tile + tile_offset(token, byte_of(i)));
#pragma unroll
            for (int i = 0; i < 2 * BATCH; ++i) {
                const uint4& bytes = narrow[i / 2];
                const uint2 low = widen<Stored>(i % 2 ? bytes.z : bytes.x), high = widen<Stored>(i % 2 ? bytes.w : bytes.y);
                const u32 wide = 2 * byte_of(i / 2) + i % 2 * 16;
                *in_shared<uint4>(step + wide / 128 * COLUMN_BYTES + swizzle<128>((way * TILE + token) * 128 + wide % 128)) =
                    {low.x, low.y, high.x, high.y};
            }
        }
    }
};
