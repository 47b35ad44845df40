// A barrier in shared memory that counts both arrivals and bytes.
#pragma once
#include "cluster.cuh"

namespace kc {

struct Mbarrier {
    static constexpr int BYTES = 8;
    u32 address;

    KC_DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    // Call this after init(), and before the block or cluster barrier that lets others use it.
    static KC_DEVICE void publish_inits() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

    KC_DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

    KC_DEVICE void arrive_at_peer(u32 rank) const {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_peer(address, rank)) : "memory");
    }

    KC_DEVICE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    // Arrives once this thread's cp.async copies so far have landed.
    KC_DEVICE void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }

    // Waits until the phase of this parity is over. Under --debug, a deadlock traps after about two seconds.
    KC_DEVICE void wait(u32 parity) const {
#ifdef KERNELCTL_DEBUG
        for (const i64 start = clock64(); !try_wait(parity);)
            if (clock64() - start > 4'000'000'000) __trap();
#else
        while (!try_wait(parity)) {}
#endif
    }

    // Returns whether the phase is over, without waiting.
    KC_DEVICE bool test(u32 parity) const {
        u32 over;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(over) : "r"(address), "r"(parity) : "memory");
        return over;
    }

    KC_DEVICE bool try_wait(u32 parity) const {
        u32 over;
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(over) : "r"(address), "r"(parity) : "memory");
        return over;
    }
};

}  // namespace kc
