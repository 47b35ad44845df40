// Programmatic dependent launch, for launches with `pdl: true`. Before sm90 these do nothing.
#pragma once
#include "common.cuh"

namespace kc {

// Lets the next kernel in the stream start its prologue. It makes no write visible.
KC_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A thread must call this before it reads or writes global memory. Only prefetches into L2, and what guides them, may
// come earlier.
KC_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts to bring the bytes at an address into L2.
KC_DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Reads an index from global memory. An EARLY read comes before the previous kernel has finished. It may be stale, so it
// must only guide prefetches, and must stay out of L1.
template <bool EARLY>
KC_DEVICE int read_index(const int* address) {
    if constexpr (!EARLY) return *address;
    int value;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address));
    return value;
}

}  // namespace kc
