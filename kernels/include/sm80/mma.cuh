// Warp-level tensor core instructions, for sm80 and later.
#pragma once
#include "../numeric.cuh"

namespace kc {

// Loads four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
KC_DEVICE void load_matrices(u32 (&r)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address));
}

KC_DEVICE void load_transposed_matrices(u32 (&r)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address));
}

// Rounds to the nearest tf32. The tensor cores would cut the low bits off, which makes every product too small.
KC_DEVICE void round_to_tf32(u32 (&r)[4]) {
#pragma unroll
    for (u32& each : r) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(each) : "f"(__uint_as_float(each)));
}

// acc[16, 8] += a[16, 32 bytes] * b[8, 32 bytes]^T. Lane l has acc[i] at row l / 4 + 8 * (i / 2) and column 2 * (l % 4) +
// i % 2.
template <class T>
KC_DEVICE void mma(float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define KC_MMA(K, TYPE)                                                                                                  \
    asm("mma.sync.aligned.m16n8k" #K ".row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
        "{%0, %1, %2, %3};"                                                                                              \
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                                         \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (sizeof(T) == 1) {
        // The tensor cores keep too few bits of an FP8 sum, so each instruction starts from zero. This needs sm89.
        float sums[4];
        asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
            : "=f"(sums[0]), "=f"(sums[1]), "=f"(sums[2]), "=f"(sums[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "f"(0.f));
#pragma unroll
        for (int i = 0; i < 4; ++i) acc[i] += sums[i];
    } else if constexpr (sizeof(T) == 4)
        KC_MMA(8, "tf32");
    else if constexpr (is_same<T, bf16>)
        KC_MMA(16, "bf16");
    else
        KC_MMA(16, "f16");
#undef KC_MMA
}

// The same for int8.
template <class T>
KC_DEVICE void mma(int (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace kc
