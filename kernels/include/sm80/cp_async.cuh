// Asynchronous copies from global to shared memory, for sm80 and later.
#pragma once
#include "../common.cuh"

namespace kc {

// Copies 16 bytes. Unless `valid`, it writes zeros and reads nothing.
KC_DEVICE void copy_async(u32 destination, const void* source, bool valid) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(valid ? 16 : 0)
                 : "memory");
}

KC_DEVICE void copy_word_async(u32 destination, const void* source, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source), "r"(valid ? 4 : 0) : "memory");
}

KC_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's newest PENDING groups have landed. Other threads see them after a barrier.
template <int PENDING>
KC_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace kc
