// How a layer's tokens are routed. A slot is one choice of one token: slot s belongs to token s / top_k.
#pragma once
#include "numeric.cuh"

namespace kc::moe {

#ifdef id_type_i64
using Id = i64;
#else
using Id = int;
#endif

struct Routing {
    const Id* ids;  // for each slot
    const routing_type* weights;
    const int* expert_map;  // or null
    int slots, top_k, experts, global_experts;

    // Returns the slot's expert on this GPU, or -1 if the slot adds nothing.
    KC_DEVICE int expert_of(int slot) const {
        const u64 id = i64(ids[slot]);
        if (id >= global_experts) return -1;
        const int expert = expert_map ? expert_map[id] : id;
        return u32(expert) < experts ? expert : -1;
    }
};

// An expert's rows are consecutive positions in the sorted list of slots. They are cut into row tiles, which are numbered
// expert after expert.
struct alignas(16) ExpertRows {
    int expert, first, count, first_tile;
};

// What the sort leaves for the GEMMs.
struct Sorted {
    int* slots;          // by position; null if there was no sort, and a slot's position is its own number
    ExpertRows* tiles;   // by row tile
    int* tile_count;
};

}  // namespace kc::moe
