// Copies of plain bytes by the tensor memory accelerator, with no tensor map. Addresses and sizes are multiples of 16.
#pragma once
#include "../sm80/cache_policy.cuh"
#include "mbarrier.cuh"

namespace kc {

KC_DEVICE void load_bytes(u32 destination, const void* source, u32 bytes, Mbarrier done, CachePolicy policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(destination), "l"(source), "r"(bytes), "r"(done.address), "l"(policy.bits) : "memory");
}

// Prefetches into L2 only, so it is safe while an earlier kernel may still write them.
KC_DEVICE void prefetch_bytes(const void* source, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

}  // namespace kc
