// Programmatic dependent launch, for launches with `pdl: true`. Before sm90 these do nothing.
#pragma once
#include "common.cuh"

namespace kc {

// Lets the next kernel in the stream start its prologue. It publishes nothing.
KC_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A thread must call this before it reads or writes global memory. Only prefetches into L2 may come earlier.
KC_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace kc
