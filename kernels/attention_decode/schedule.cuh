// Works out a warp's tiles from the lengths on the device. Each warp does so for itself, and waits for no other.
#pragma once
#include "request.cuh"
#include "split_range.cuh"

// A position in the work: one step of one request.
struct WorkIterator {
    int request;
    u32 step;
    KvRange visible;

    KC_DEVICE int first_token(int warp) const { return visible.first_tile() + step * STEP_TOKENS + warp / HEADS * TILE; }

    // Moves on by this many steps. Those past the last request have no tokens.
    template <bool EARLY = false>
    KC_DEVICE void advance(const Arguments& args, u32 steps) {
        step += steps;
#pragma unroll 1
        for (u32 own_steps = visible.steps(); step >= own_steps && request + 1 < args.batch; own_steps = visible.steps()) {
            step -= own_steps;
            visible = KvRange::of<EARLY>(args, ++request);
        }
    }
};

// This block's range of steps, and the first of them.
struct Assignment {
    SplitRange range;
    WorkIterator work;
};

// Merging splits takes a block about as long as loading this many more steps does.
constexpr u32 MERGE_STEPS = (128 << 10) / (WARPS * STAGE_BYTES);

template <bool EARLY = false>
KC_DEVICE Assignment find_assignment(const Arguments& args) {
    const int lane = lane_id();
    const auto range_of = [&](int request) { return request < args.batch ? KvRange::of<EARLY>(args, request) : KvRange{}; };
    const auto steps_of = [&](int request, const KvRange& visible) { return request < args.batch ? visible.steps() : 0; };

    KvRange visible = range_of(lane);
    const KvRange own = range_of(blockIdx.y);
    u32 steps = steps_of(lane, visible), total = steps, longest = steps;
#pragma unroll 4
    for (int request = WARP + lane; request < args.batch; request += WARP) {
        const u32 more = steps_of(request, range_of(request));
        total += more, longest = max(longest, more);
    }
    const SplitRange range(__reduce_add_sync(~0u, total), blockIdx.y, gridDim.y);

    // If no request is much longer than a range, and each can have a split to itself, nothing needs merging.
    if (args.batch <= gridDim.y && __reduce_max_sync(~0u, longest) <= range.size + MERGE_STEPS)
        return {SplitRange(steps_of(blockIdx.y, own), 0, 1), {min(int(blockIdx.y), args.batch - 1), 0, own}};

    // Skip 32 requests at a time, then scan the 32 among which the range begins.
    int first = 0;
    u32 offset = range.begin;
    for (u32 passed; first + WARP < args.batch && (passed = __reduce_add_sync(~0u, steps)) <= offset; offset -= passed) {
        first += WARP;
        visible = range_of(first + lane), steps = steps_of(first + lane, visible);
    }
    const int count = min(args.batch - first, WARP);
    u32 through = steps;
    for (int distance = 1; distance < count; distance *= 2) {
        const u32 before = __shfl_up_sync(~0u, through, distance);
        if (lane >= distance) through += before;
    }
    const int found = __popc(__ballot_sync(~0u, lane < count - 1 && through <= offset));
    const u32 step = offset - __shfl_sync(~0u, through - steps, found);
    return {range, {first + found, step, visible.from_lane(found)}};
}
