// The main loop, for either way of loading tiles. Each warp keeps its own ring full, across the ends of requests too.
//
// A Loader has four methods. load(stage, tile) starts loading a tile, and skip() stands in for it past the split's last
// step. wait(stage, parity, first token, visible) blocks until the tile has arrived. fence() must follow ordinary writes
// to a stage that will be loaded again.
#pragma once
#include "merge.cuh"
#include "pages.cuh"
#include "pdl.cuh"
#include "unowned_queries.cuh"

template <class Loader>
KC_DEVICE void decode(const Arguments& args, const Merger& merger, const Loader& loader, int warp) {
    wait_for_previous_kernel();
    auto [range, work] = find_assignment(args);
    // The next kernel may start only near the end, or what it prefetches would leave L2 before it is used.
    const auto allow_next_near_end = [end = range.end](u32 position) {
        if (end - position <= 2 * STAGES) allow_next_kernel();
    };
    allow_next_near_end(range.begin);
    PageIterator<> pages(args, work, warp, range.end - range.begin);
    if (warp < HEADS) Queries::prefetch(args, work.request, kv_head_of(warp));
    const auto feed = [&, end = range.end](int stage, u32 position) {
        if (position < end)
            loader.load(stage, pages.next(args, warp));
        else
            loader.skip();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) feed(stage, range.begin + stage);
    if constexpr (ragged_q) zero_unowned_queries(args, merger.out, merger.lse, warp, WARPS);

    SplitRequest continued{}, begun{};
    Arrival arrival = Arrival::not_yet;  // for the continued request
    u32 stage = 0, parity = 0;
    for (u32 position = range.begin; position < range.end;) {
        const u32 start = position - work.step, steps = work.visible.steps(), stop = min(start + steps, range.end);
        const Queries queries(args, work, kv_head_of(warp));
        if (stop < range.end && warp < HEADS) Queries::prefetch(args, work.request + 1, kv_head_of(warp));
        Attention attention;
        const auto refill = [&] {
            __syncwarp();
            feed(stage, position + STAGES - 1);
            if (++stage == STAGES) stage = 0, parity ^= 1;
        };
        for (;; refill(), ++work.step) {
            allow_next_near_end(position);
            const int first_token = work.first_token(warp);
            loader.wait(stage, parity, first_token, work.visible);
            if (first_token < work.visible.end)
                attention.add_tile(args, queries, work, first_token, stage_address(warp, stage));
            if (++position == stop) break;
        }

        const bool whole = range.holds(start, steps), began_here = start >= range.begin, last = position == range.end;
        if (!began_here) continued = range.split_request(work.request, start, steps);
        if constexpr (with_v_scales) attention.scale_output(queries.value_scale);
        __syncwarp();
        merger.merge_warps(attention, warp, stage, work.request, whole, SplitRequest::slot(began_here), [&] {
            if (!last) loader.fence();
        });
        if (last) {
            if (began_here && !whole) begun = range.split_request(work.request, start, steps);
            break;
        }
        refill();
        if (!began_here) arrival = merger.arrive_early(continued);
        work.advance(args, 1);
    }
    merger.merge_splits(continued, begun, arrival);
}
