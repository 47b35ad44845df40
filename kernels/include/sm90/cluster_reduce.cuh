// Split-K inside a cluster: partial sums meet in shared memory, in a fixed order, with no workspace.
#pragma once
#include "../shared.cuh"
#include "cluster.cuh"

namespace kc {

// Every block of the cluster has partial sums for the same tile. Warp w's share belongs to block w % blocks, to which
// the other blocks send theirs. Returns whether this warp now has the total.
//
// `inbox` may be memory that the main loop used. It takes ceil(warps / blocks) * (blocks - 1) times a warp's
// accumulators. Threads that have no accumulators call stand_by_for_reduction() instead.
template <int SLABS, int COUNT>
KC_DEVICE bool reduce_over_cluster(float (&acc)[SLABS][COUNT], u32 inbox, int warp, u32 blocks) {
    constexpr int VECTORS = SLABS * COUNT / 4, VECTOR_STRIDE = WARP * 16, SLOT_BYTES = VECTORS * VECTOR_STRIDE;
    const u32 rank = cluster_rank(), owner = warp % blocks;
    const u32 slots = inbox + warp / blocks * (blocks - 1) * SLOT_BYTES + lane_id() * 16;

    cluster_meet();  // every block is done with its stages
    if (rank != owner) {
        const u32 slot = address_in_peer(slots + (rank - (rank > owner)) * SLOT_BYTES, owner);
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            const float* v = &acc[4 * i / COUNT][4 * i % COUNT];
            store_to_peer(slot + i * VECTOR_STRIDE, {v[0], v[1], v[2], v[3]});
        }
    }
    cluster_sync();
    if (rank != owner) return false;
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

KC_DEVICE void stand_by_for_reduction() {
    cluster_meet();
    cluster_meet();
}

}  // namespace kc
