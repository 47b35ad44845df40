// The main loop, for either way of loading tiles. Each warp keeps its own ring full, across the ends of requests too.
//
// A Loader has load(stage, source); skip(), in its place past the end of the share; wait(stage, parity, first token,
// visible); and fence(), which comes after ordinary writes to a stage that will be loaded again.
#pragma once
#include "merge.cuh"
#include "pages.cuh"
#include "pdl.cuh"

template <class Loader>
KC_DEVICE void decode(const Arguments& args, const Merger& merger, const Loader& loader, int warp) {
    wait_for_previous_kernel();
    auto [share, cursor] = find_assignment(args);
    // Any sooner, and what the next launch prefetches would be gone from L2 before it starts.
    const auto allow_next_near_end = [end = share.end](u32 position) {
        if (end - position <= 2 * STAGES) allow_next_kernel();
    };
    allow_next_near_end(share.begin);
    Sources<> sources(args, cursor, warp, share.end - share.begin);
    if (warp < HEADS) Queries::prefetch(args, cursor.request, kv_head_of(warp));
    const auto feed = [&, end = share.end](int stage, u32 position) {
        if (position < end)
            loader.load(stage, sources.next(args, warp));
        else
            loader.skip();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) feed(stage, share.begin + stage);

    Divided continued{}, begun{};
    u32 stage = 0, parity = 0;
    for (u32 position = share.begin; position < share.end;) {
        const u32 start = position - cursor.step, steps = cursor.visible.steps(), stop = min(start + steps, share.end);
        const Queries queries(args, cursor, kv_head_of(warp));
        if (stop < share.end && warp < HEADS) Queries::prefetch(args, cursor.request + 1, kv_head_of(warp));
        Attention attention;
        const auto refill = [&] {
            __syncwarp();
            feed(stage, position + STAGES - 1);
            if (++stage == STAGES) stage = 0, parity ^= 1;
        };
        for (;; refill(), ++cursor.step) {
            allow_next_near_end(position);
            const int first_token = cursor.first_token(warp);
            loader.wait(stage, parity, first_token, cursor.visible);
            if (first_token < cursor.visible.end)
                attention.add_tile(args, queries, cursor, first_token, stage_address(warp, stage));
            if (++position == stop) break;
        }

        const bool whole = share.holds(start, steps), began_here = start >= share.begin, last = position == share.end;
        if (!began_here) continued = share.divide(cursor.request, start, steps);
        __syncwarp();
        merger.merge_warps(attention, warp, stage, cursor.request, whole, Divided::slot(began_here), [&] {
            if (!last) loader.fence();
        });
        if (last) {
            if (began_here && !whole) begun = share.divide(cursor.request, start, steps);
            break;
        }
        refill();
        cursor.advance(args, 1);
    }
    merger.merge_splits(continued, begun);
}
