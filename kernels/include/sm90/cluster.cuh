// Thread block clusters, and the shared memory of a block's peers.
#pragma once
#include "../common.cuh"

namespace kc {

KC_DEVICE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// Returns the cluster's place along the grid's x. A launch with no clusters has one for each block.
KC_DEVICE u32 cluster_index() {
    u32 index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

KC_DEVICE u32 cluster_count() {
    u32 count;
    asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
    return count;
}

// A barrier for every thread of the cluster. Stores before it, to any block, are visible after it.
KC_DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory"); }

// The same barrier without the memory fence, which is the costly part.
KC_DEVICE void cluster_sync_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory"); }

// The two halves of that barrier, so that a thread can work in between. One that touches no peer need not wait.
KC_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
KC_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Returns the address of the same place in the shared memory of another block of the cluster.
KC_DEVICE u32 address_in_peer(u32 address, u32 rank) {
    u32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
    return remote;
}

}  // namespace kc
