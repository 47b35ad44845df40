// Converts four 8-bit cache elements to two pairs of f16, which holds every e4m3 and i8 value exactly.
#pragma once
#include "numeric.cuh"

// Converts e4m3 on targets with no instruction for it. Its bits, one place lower, are an f16 that is 256 times too small.
KC_DEVICE uint2 widen_e4m3_by_shifts(kc::u32 bytes) {
    const auto pair = [](kc::u32 high_bytes) {
        kc::u32 halves = (high_bytes & 0x80008000) | (high_bytes >> 1 & 0x3F803F80);
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5C005C00));
        return halves;
    };
    return {pair(__byte_perm(bytes, 0, 0x1404)), pair(__byte_perm(bytes, 0, 0x3424))};
}

template <class T>
KC_DEVICE uint2 widen(kc::u32 bytes) {
    uint2 pairs;
    if constexpr (kc::is_same<T, kc::e4m3>) {
#if __CUDA_ARCH__ >= 890
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
            : "=r"(pairs.x), "=r"(pairs.y) : "r"(bytes));
#else
        pairs = widen_e4m3_by_shifts(bytes);
#endif
    } else {
        // With 0x64 above it, the byte x + 128 is the f16 x + 1152.
        bytes ^= 0x80808080;
        asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pairs.x) : "r"(__byte_perm(bytes, 0x64, 0x4140)), "r"(0x64806480));
        asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pairs.y) : "r"(__byte_perm(bytes, 0x64, 0x4342)), "r"(0x64806480));
    }
    return pairs;
}
