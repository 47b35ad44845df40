// Adds up a tile whose K was shared among the teams of a block and the blocks of a cluster, in a fixed order. Sums
// travel one way, into an inbox in shared memory, so only the warp that adds them up ever waits. It works once per launch.
#pragma once
#include "../shared.cuh"
#include "mbarrier.cuh"

namespace kc {

// A block has SHARERS teams. Warp w of every team holds the same elements. Their owner is in block w % blocks.
template <int SHARERS, int ARRAYS, int COUNT>
struct PartialSums {
    static constexpr int VECTORS = ARRAYS * COUNT / 4, VECTOR_STRIDE = WARP * 16, SLOT_BYTES = VECTORS * VECTOR_STRIDE;
    u32 barriers;  // one for each warp of a team
    u32 inbox;     // ceil(warps / blocks) * (SHARERS * blocks - 1) slots
    u32 blocks;

    // One thread for each warp of a team calls this. A cluster barrier must follow, by when the inboxes must be free.
    KC_DEVICE void init(int warp) const {
        arrived(warp).init(1 + (SHARERS - 1) * WARP);
        arrived(warp).arrive_expecting((blocks - 1) * SHARERS * SLOT_BYTES);
    }

    // Returns whether this warp now has the total.
    template <class Sum>
    KC_DEVICE bool reduce(Sum (&acc)[ARRAYS][COUNT], u32 rank, int team, int warp) const {
        const u32 owner_rank = warp % blocks, others = SHARERS * blocks - 1;
        const u32 me = rank * SHARERS + team, owner = owner_rank * SHARERS + warp / blocks % SHARERS;
        const u32 slots = inbox + warp / blocks * others * SLOT_BYTES + lane_id() * 16;
        const u32 slot = slots + (me - (me > owner)) * SLOT_BYTES;
        if (rank != owner_rank) {
            // The bytes count on the owner's barrier, so no fence is needed.
            const u32 remote = address_in_peer(slot, owner_rank), done = address_in_peer(arrived(warp).address, owner_rank);
            each_vector(acc, [&](Sum* v, u32 offset) {
                asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                             ::"r"(remote + offset), "f"(word(v[0])), "f"(word(v[1])), "f"(word(v[2])), "f"(word(v[3])), "r"(done) : "memory");
            });
            return false;
        }
        if (SHARERS > 1 && me != owner) {
            each_vector(acc, [&](Sum* v, u32 offset) {
                asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
                             ::"r"(slot + offset), "f"(word(v[0])), "f"(word(v[1])), "f"(word(v[2])), "f"(word(v[3])) : "memory");
            });
            arrived(warp).arrive();
            return false;
        }
        arrived(warp).wait(0);
#pragma unroll 1
        for (u32 sender = 0; sender < others; ++sender) {
            each_vector(acc, [&](Sum* v, u32 offset) {
                const float4 part = load_shared_float4(slots + sender * SLOT_BYTES + offset);
                v[0] += bit_cast<Sum>(part.x), v[1] += bit_cast<Sum>(part.y), v[2] += bit_cast<Sum>(part.z), v[3] += bit_cast<Sum>(part.w);
            });
        }
        return true;
    }

    KC_DEVICE Mbarrier arrived(int warp) const { return {barriers + warp * Mbarrier::BYTES}; }

    // Integer sums travel in the same instructions as floats.
    template <class Sum>
    static KC_DEVICE float word(Sum sum) { return bit_cast<float>(sum); }

    template <class Sum, class Body>
    static KC_DEVICE void each_vector(Sum (&acc)[ARRAYS][COUNT], Body body) {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) body(&acc[4 * i / COUNT][4 * i % COUNT], i * VECTOR_STRIDE);
    }
};

}  // namespace kc
