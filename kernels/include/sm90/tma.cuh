// Tile copies between global and shared memory by the tensor memory accelerator. One thread issues each.
#pragma once
#include "../sm80/cache_policy.cuh"
#include "mbarrier.cuh"

namespace kc {

// A TMA descriptor, as a manifest's `tensor_maps` pass it. Take it as a `const __grid_constant__` parameter.
struct alignas(64) TensorMap {
    u8 opaque[128];

    KC_DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

    // Prefetches a box into L2 only, so it is safe while an earlier kernel may still write the tensor.
    KC_DEVICE void prefetch(int row, int column) const {
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(this), "r"(column), "r"(row) : "memory");
    }

    // Loads a box. What lies outside the tensor reads as zero, and counts towards the barrier's bytes all the same.
    KC_DEVICE void load(u32 destination, int row, int column, Mbarrier done) const {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                     ::"r"(destination), "l"(this), "r"(column), "r"(row), "r"(done.address) : "memory");
    }

    // Loads a box to the same place, and the same barrier, in each block of the cluster whose rank is in the mask.
    KC_DEVICE void multicast(u32 destination, int row, int column, Mbarrier done, u16 ranks) const {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1, {%2, %3}], [%4], %5;"
                     ::"r"(destination), "l"(this), "r"(column), "r"(row), "r"(done.address), "h"(ranks) : "memory");
    }

    // Stores a box, clipped to the tensor. Each store is a group of its own for wait_for_store_reads().
    KC_DEVICE void store(u32 source, int row, int column) const {
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
                     "cp.async.bulk.commit_group;" ::"l"(this), "r"(column), "r"(row), "r"(source) : "memory");
    }

    // The same for a batch of matrices, each of which is clipped by itself.

    KC_DEVICE void prefetch(int row, int column, int batch_index) const {
        asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                     ::"l"(this), "r"(column), "r"(row), "r"(batch_index) : "memory");
    }

    KC_DEVICE void load(u32 destination, int row, int column, Mbarrier done, int batch_index) const {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                     ::"r"(destination), "l"(this), "r"(column), "r"(row), "r"(batch_index), "r"(done.address) : "memory");
    }

    KC_DEVICE void multicast(u32 destination, int row, int column, Mbarrier done, u16 ranks, int batch_index) const {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                     ::"r"(destination), "l"(this), "r"(column), "r"(row), "r"(batch_index), "r"(done.address), "h"(ranks) : "memory");
    }

    KC_DEVICE void load(u32 destination, int row, int column, Mbarrier done, int batch_index, CachePolicy policy) const {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                     ::"r"(destination), "l"(this), "r"(column), "r"(row), "r"(batch_index), "r"(done.address), "l"(policy.bits) : "memory");
    }

    KC_DEVICE void multicast(u32 destination, int row, int column, Mbarrier done, u16 ranks, int batch_index, CachePolicy policy) const {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
                     " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
                     ::"r"(destination), "l"(this), "r"(column), "r"(row), "r"(batch_index), "r"(done.address), "h"(ranks), "l"(policy.bits)
                     : "memory");
    }

    KC_DEVICE void store(u32 source, int row, int column, int batch_index) const {
        asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
                     "cp.async.bulk.commit_group;" ::"l"(this), "r"(column), "r"(row), "r"(batch_index), "r"(source) : "memory");
    }

    // The same for a tensor of five axes. A corner has the outermost first.
    struct Corner {
        int v, w, z, y, x;
    };

    KC_DEVICE void prefetch(Corner at) const {
        asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
                     ::"l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(at.v) : "memory");
    }

    KC_DEVICE void load(u32 destination, Corner at, Mbarrier done) const {
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
                     ::"r"(destination), "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(at.v), "r"(done.address) : "memory");
    }

    KC_DEVICE void multicast(u32 destination, Corner at, Mbarrier done, u16 ranks) const {
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
                     ::"r"(destination), "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(at.v), "r"(done.address), "h"(ranks) : "memory");
    }

    KC_DEVICE void load(u32 destination, Corner at, Mbarrier done, CachePolicy policy) const {
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
                     ::"r"(destination), "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(at.v), "r"(done.address), "l"(policy.bits)
                     : "memory");
    }

    KC_DEVICE void multicast(u32 destination, Corner at, Mbarrier done, u16 ranks, CachePolicy policy) const {
        asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
                     " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;"
                     ::"r"(destination), "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(at.v), "r"(done.address), "h"(ranks),
                       "l"(policy.bits) : "memory");
    }
};

// Waits until all but this thread's newest PENDING stores have read their shared memory.
template <int PENDING>
KC_DEVICE void wait_for_store_reads() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
KC_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Returns true in one lane of a converged warp. The compiler knows that, and so keeps the lane's work in uniform registers.
KC_DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

}  // namespace kc
