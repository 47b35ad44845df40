// Split-K inside a cluster: partial sums meet in shared memory, in a fixed order, with no workspace.
#pragma once
#include "../shared.cuh"
#include "mbarrier.cuh"

namespace kc {

// Every block of the cluster has partial sums for the same tile. Warp w's share belongs to block w % blocks, to which
// the other blocks send theirs. It works once per launch.
template <int WARPS>
struct ClusterReduction {
    static constexpr int BARRIER_BYTES = WARPS * Mbarrier::BYTES;
    u32 barriers;

    // By one thread. A block barrier must follow.
    KC_DEVICE void init() const {
        for (int warp = 0; warp < WARPS; ++warp) received(warp).init(1);
        Mbarrier::publish_inits();
    }

    // Returns whether this warp now has the total. `inbox` may be memory that the main loop used. It takes
    // ceil(WARPS / blocks) * (blocks - 1) times a warp's accumulators.
    template <int SLABS, int COUNT>
    KC_DEVICE bool operator()(float (&acc)[SLABS][COUNT], u32 inbox, int warp, u32 blocks) const {
        constexpr int VECTORS = SLABS * COUNT / 4, VECTOR_STRIDE = WARP * 16, SLOT_BYTES = VECTORS * VECTOR_STRIDE;
        const u32 rank = cluster_rank(), owner = warp % blocks;
        const u32 slots = inbox + warp / blocks * (blocks - 1) * SLOT_BYTES + lane_id() * 16;
        if (rank == owner && lane_id() == 0) received(warp).arrive_expecting((blocks - 1) * SLOT_BYTES);
        cluster_meet();  // every block is done with its stages

        if (rank != owner) {
            const u32 slot = address_in_peer(slots + (rank - (rank > owner)) * SLOT_BYTES, owner);
            const u32 barrier = address_in_peer(received(warp).address, owner);
#pragma unroll
            for (int i = 0; i < VECTORS; ++i) send(slot + i * VECTOR_STRIDE, &acc[4 * i / COUNT][4 * i % COUNT], barrier);
            return false;
        }
        received(warp).wait(0);
#pragma unroll 1
        for (u32 sender = 0; sender < blocks - 1; ++sender) {
#pragma unroll
            for (int i = 0; i < VECTORS; ++i) {
                const float4 part = load_shared_float4(slots + sender * SLOT_BYTES + i * VECTOR_STRIDE);
                float* v = &acc[4 * i / COUNT][4 * i % COUNT];
                v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w;
            }
        }
        return true;
    }

    // What threads that have no accumulators call instead.
    KC_DEVICE void stand_by() const { cluster_meet(); }

    KC_DEVICE Mbarrier received(int warp) const { return {barriers + warp * Mbarrier::BYTES}; }

    // The bytes count on the receiver's barrier, so no fence is needed.
    static KC_DEVICE void send(u32 remote, const float* v, u32 barrier) {
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                     ::"r"(remote), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "r"(barrier) : "memory");
    }
};

}  // namespace kc
