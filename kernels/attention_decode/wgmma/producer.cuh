// A loading warp: its tile of every step of the share, from the caches into the ring.
#pragma once
#include "ring.cuh"
#include "../cache_map.cuh"
#include "../widen.cuh"

// A box is one column of one tile.
struct Producer {
    static constexpr int COLUMNS = TOKEN_BYTES / SWIZZLE;
    const Arguments& args;
    const TensorMap &k_map, &v_map;
    int way;

    // The previous kernel may yet change the lengths or the page table. Then this fetches the wrong pages, and no more.
    KC_DEVICE void prefetch(u32 steps) const {
        const auto [share, first] = find_assignment<true>(args);
        steps = min(steps, share.end - share.begin);
        Sources<true> sources(args, first, way, steps);
#pragma unroll 1
        for (; steps > 0; --steps) {
            const Source source = sources.next(args, way);
            if (source.is_empty() || !elect_one()) continue;
#pragma unroll
            for (int column = 0; column < COLUMNS; ++column)
                prefetch_box(args, k_map, source, way, column), prefetch_box(args, v_map, source, way, column);
        }
    }

    KC_DEVICE void run() const {
        const auto [share, first] = find_assignment(args);
        u32 steps = share.end - share.begin;
        Sources<> sources(args, first, way, steps);
        Ring ring;
        if constexpr (NARROW) {
            const auto feed = [&](int stage) {
                copy(sources.next(args, way), stage_address(way, stage), TILE * SWIZZLE, TILE_BYTES, ring.landed(way, stage));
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
                const Source source = sources.next(args, way);
                copy(source, ring.keys() + way * TILE * 128, COLUMN_BYTES, STEP_BYTES, ring.acquire());
            }
        }
    }

private:
    // Past the end of a request nothing is copied, and the stage keeps whatever it had.
    KC_DEVICE void copy(const Source& source, u32 keys, u32 column_stride, u32 values_offset, Mbarrier done) const {
        if (elect_one()) {
            if (source.is_empty()) {
                done.arrive();
            } else {
                done.arrive_expecting(STAGE_BYTES);
#pragma unroll
                for (int column = 0; column < COLUMNS; ++column) {
                    load_box(args, k_map, source, way, column, keys + column * column_stride, done);
                    load_box(args, v_map, source, way, column, keys + column * column_stride + values_offset, done);
                }
            }
        }
        __syncwarp();
    }

    // Eight lanes take the same 16 bytes of eight tokens, which the swizzles spread over all the banks.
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
                *in_shared<uint4>(step + wide / 128 * COLUMN_BYTES + swizzle<128>((way * TILE + token) * 128 + wide % 128)) = {low.x, low.y, high.x, high.y};
            }
        }
    }
};
