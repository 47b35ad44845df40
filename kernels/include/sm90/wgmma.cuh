// Warpgroup matrix multiplication: acc[64, N] += a[64, 32 bytes] * b[N, 32 bytes]^T.
//
// Thread t of the warpgroup holds N / 2 accumulators. Number i is at row 16 * (t / 32) + t % 32 / 4 + 8 * (i / 2 % 2) and
// column 8 * (i / 4) + 2 * (t % 4) + i % 2.
#pragma once
#include "../numeric.cuh"
#include "wgmma_shapes.cuh"

namespace kc {

constexpr int WARPGROUP = 128;
constexpr int WGMMA_ROWS = 64;
constexpr int WGMMA_K_BYTES = 32;

template <class T>
struct WgmmaOp {
    KC_STATIC_ASSERT((is_same<T, tf32>), "wgmma does not take this type");
    static constexpr char types[] = "k8.f32.tf32.tf32", shared_tail[] = " ", register_tail[] = " ";
};
template <>
struct WgmmaOp<bf16> {
    static constexpr char types[] = "k16.f32.bf16.bf16", shared_tail[] = ", 0, 0", register_tail[] = ", 0";
};
template <>
struct WgmmaOp<f16> {
    static constexpr char types[] = "k16.f32.f16.f16", shared_tail[] = ", 0, 0", register_tail[] = ", 0";
};
template <>
struct WgmmaOp<e4m3> {
    static constexpr char types[] = "k32.f32.e4m3.e4m3", shared_tail[] = " ", register_tail[] = " ";
};

// For 16-bit operands in shared memory of which one or both are transposed: they have M or N along their rows.
template <class T, bool A, bool B>
struct Transposing;
template <class T, bool A, bool B>
struct WgmmaOp<Transposing<T, A, B>> : WgmmaOp<T> {
    static constexpr char shared_tail[] = {',', '0' + A, ',', '0' + B, 0};
};

// An operand in shared memory, with K along rows of 128 swizzled bytes, as TMA writes it.
struct Descriptor {
    u32 low;

    KC_DEVICE explicit Descriptor(u32 address) : low((address & 0x3FFFF) >> 4) {}

    // A transposed one is boxes of 64 along M or N, each with a row for every K.
    KC_DEVICE Descriptor(u32 address, u32 box_bytes) : low(Descriptor(address).low | box_bytes >> 4 << 16) {}

    // Bits 32 to 45 hold the distance between groups of 8 rows, and the top two select the swizzle.
    KC_DEVICE u64 at(u32 offset) const { return u64(1024 >> 4 | 1u << 30) << 32 | (low + (offset >> 4)); }
};

// Overwrites the accumulators unless `add` is set. `a` is a descriptor, or a fragment in four registers. Those of
// int8 are ints.
template <class T, int COUNT, class A, class Sum>
KC_DEVICE void wgmma(Sum (&acc)[COUNT], const A& a, u64 b, bool add) {
    WgmmaShape<2 * COUNT>::template run<WgmmaOp<T>>(acc, a, b, add);
}

// Returns the accumulators of a narrower wgmma, which computes only the first 2 * USED columns.
template <int USED, int COUNT>
KC_DEVICE auto& first_registers(float (&acc)[COUNT]) {
    return reinterpret_cast<float (&)[USED]>(acc);
}

// Call this before the first wgmma, and after any other access to its registers.
KC_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

KC_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the newest PENDING committed groups are done.
template <int PENDING>
KC_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across this point. It does not know that only the wait
// for a wgmma defines them.
template <int COUNT>
KC_DEVICE void fence_registers(float (&acc)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

template <int COUNT>
KC_DEVICE void fence_registers(int (&acc)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(acc[i])::"memory");
}

// A producer warpgroup gives up registers, and the consumers take them. Each must be the first thing in its branch.
template <int REGISTERS>
KC_DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
KC_DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

}  // namespace kc
