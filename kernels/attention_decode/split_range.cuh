// The requests' steps, laid end to end, are cut into equal ranges: one for each split. So a long request is spread over
// many blocks, a block may have many short ones, and the balance does not depend on the lengths. schedule.cuh has one exception.
#pragma once
#include "common.cuh"

// A request whose steps lie in the ranges of several splits.
struct SplitRequest {
    int request;
    kc::u32 first_split : 16, splits : 16;  // no splits: there is no such request

    // Returns the slot for a block's partial result. A range has at most two split requests: one that began before it, and
    // one that begins in it.
    static KC_DEVICE int slot(bool began_here) { return began_here; }
};

// The steps of one split.
struct SplitRange {
    kc::u32 size, begin, end;

    KC_DEVICE SplitRange(kc::u32 total_steps, kc::u32 split, kc::u32 splits)
        : size((total_steps + splits - 1) / splits), begin(min(split * size, total_steps)),
          end(min(begin + size, total_steps)) {}

    KC_DEVICE bool holds(kc::u32 start, kc::u32 steps) const { return start >= begin && start + steps <= end; }

    KC_DEVICE SplitRequest split_request(int request, kc::u32 start, kc::u32 steps) const {
        return {request, start / size, (start + steps - 1) / size - start / size + 1};
    }
};
