// A consumer warpgroup's loop over K for FP8 whose scales wait until the end.
//
// The tensor cores keep about 14 bits of an FP8 sum, so the larger it grows, the more they cut off each product. It is
// therefore promoted at intervals. A second set of fp32 totals would not fit beside the largest tile, so only each sum's
// leading 16 bits move, two to a register. The remainder, under 1/128 of the sum, stays in the accumulator. Nothing is lost.
#pragma once
#include "main_loop.cuh"

namespace kc::gemm {

#ifndef PROMOTION_STAGES
#define PROMOTION_STAGES 8
#endif

template <int COUNT>
struct LeadingBits {
    int pairs[SLABS][COUNT / 2] = {};

    KC_DEVICE void add_to(float (&acc)[SLABS][COUNT]) const {
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
            for (int i = 0; i < COUNT / 2; ++i)
                acc[slab][2 * i] += __uint_as_float(u32(pairs[slab][i]) << 16), acc[slab][2 * i + 1] += leading(pairs[slab][i]);
    }

    KC_DEVICE void take_from(float (&acc)[SLABS][COUNT]) {
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll
            for (int i = 0; i < COUNT / 2; ++i) {
                const u32 low = __float_as_uint(acc[slab][2 * i]), high = __float_as_uint(acc[slab][2 * i + 1]);
                pairs[slab][i] = __byte_perm(low, high, 0x7632);
                acc[slab][2 * i] -= leading(low), acc[slab][2 * i + 1] -= leading(high);
            }
            fence_registers(acc[slab]), fence_registers(pairs[slab]);
        }
    }

    static KC_DEVICE float leading(u32 bits) { return __uint_as_float(bits & 0xFFFF0000); }
};

// The callbacks are those of multiply(). The first two are over before the leading bits need any registers.
template <int COUNT, class Started, class AfterTwoSteps, class AllIssued>
KC_DEVICE void multiply_promoted(float (&acc)[SLABS][COUNT], Ring& ring, int k_tiles, int first_row, Started started,
                                 AfterTwoSteps after_two_steps, AllIssued all_issued) {
    const auto if_last = [&] { if (k_tiles <= PROMOTION_STAGES) all_issued(); };
    multiply(acc, ring, min(k_tiles, PROMOTION_STAGES), first_row, started, after_two_steps, if_last);
    LeadingBits<COUNT> leading;
#pragma unroll 1
    while (k_tiles > PROMOTION_STAGES) {
        k_tiles -= PROMOTION_STAGES;
        leading.add_to(acc), leading.take_from(acc);
        multiply<true>(acc, ring, min(k_tiles, PROMOTION_STAGES), first_row, [] {}, [] {}, if_last);
    }
    leading.add_to(acc);
}

}  // namespace kc::gemm
