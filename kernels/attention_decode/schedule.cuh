// Works out a warp's tiles from the lengths on the device. Each warp does so for itself, and waits for no other.
#pragma once
#include "geometry.cuh"
#include "pdl.cuh"
#include "split_range.cuh"

// The tokens that any query of a request sees. A length that is negative or past the page table counts as 0. Clamping it
// instead would use the table's unused entries, which may name other requests' pages.
struct KvRange {
    int begin, end;

    KC_DEVICE KvRange(const Arguments& args, int length) : begin(0), end(u32(length) <= u32(args.capacity) ? length : 0) {
        if constexpr (windowed) begin = max(end - args.q_tokens + 1 - args.window, 0);
    }

    KC_DEVICE int first_tile() const { return begin & -TILE; }

    // An empty request has a step too, to write its zeros.
    KC_DEVICE u32 steps() const { return max(u32(end - first_tile() + STEP_TOKENS - 1) / STEP_TOKENS, 1u); }

    KC_DEVICE bool has(int token) const { return (!windowed || token >= begin) && token < end; }
};

// A position in the work: one step of one request.
struct WorkIterator {
    int request;
    u32 step;
    KvRange visible;

    KC_DEVICE int first_token(int warp) const { return visible.first_tile() + step * STEP_TOKENS + warp / HEADS * TILE; }

    // Moves on by this many steps. Those past the last request have no tokens.
    template <bool EARLY = false>
    KC_DEVICE void advance(const Arguments& args, u32 steps) {
#pragma unroll 1
        for (step += steps; step >= visible.steps() && request + 1 < args.batch;) {
            step -= visible.steps();
            visible = {args, read_index<EARLY>(args.lengths + ++request)};
        }
    }
};

// This block's range of steps, and the first of them.
struct Assignment {
    SplitRange range;
    WorkIterator work;
};

template <bool EARLY = false>
KC_DEVICE Assignment find_assignment(const Arguments& args) {
    const int lane = lane_id();
    const auto length_of = [&](int request) { return request < args.batch ? read_index<EARLY>(args.lengths + request) : 0; };
    const auto steps_of = [&](int request, int length) { return request < args.batch ? KvRange(args, length).steps() : 0; };

    int length = length_of(lane);
    u32 steps = steps_of(lane, length), total = steps;
#pragma unroll 4
    for (int request = WARP + lane; request < args.batch; request += WARP) total += steps_of(request, length_of(request));
    const SplitRange range(__reduce_add_sync(~0u, total), blockIdx.y, gridDim.y);

    // Skip 32 requests at a time, then scan the 32 among which the range begins.
    int first = 0;
    u32 offset = range.begin;
    for (u32 passed; first + WARP < args.batch && (passed = __reduce_add_sync(~0u, steps)) <= offset; offset -= passed) {
        first += WARP;
        length = length_of(first + lane), steps = steps_of(first + lane, length);
    }
    const int count = min(args.batch - first, WARP);
    u32 through = steps;
    for (int distance = 1; distance < count; distance *= 2) {
        const u32 before = __shfl_up_sync(~0u, through, distance);
        if (lane >= distance) through += before;
    }
    const int found = __popc(__ballot_sync(~0u, lane < count - 1 && through <= offset));
    const u32 step = offset - __shfl_sync(~0u, through - steps, found);
    return {range, {first + found, step, {args, __shfl_sync(~0u, length, found)}}};
}
