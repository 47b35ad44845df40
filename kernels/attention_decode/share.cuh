// The requests' steps, laid end to end, are cut into equal shares: one for each split. So a long request is spread over
// many blocks, a block may have many short ones, and the balance does not depend on the lengths.
#pragma once
#include "common.cuh"

// A request whose steps lie in the shares of several splits.
struct Divided {
    int request;
    kc::u32 first_split : 16, splits : 16;  // no splits: there is no such request

    // A share has at most two divided requests: one that began before it, and one that begins in it.
    static KC_DEVICE int slot(bool began_here) { return began_here; }
};

struct Share {
    kc::u32 size, begin, end;

    KC_DEVICE Share(kc::u32 total_steps, kc::u32 split, kc::u32 splits)
        : size((total_steps + splits - 1) / splits), begin(min(split * size, total_steps)),
          end(min(begin + size, total_steps)) {}

    KC_DEVICE bool holds(kc::u32 start, kc::u32 steps) const { return start >= begin && start + steps <= end; }

    KC_DEVICE Divided divide(int request, kc::u32 start, kc::u32 steps) const {
        return {request, start / size, (start + steps - 1) / size - start / size + 1};
    }
};
