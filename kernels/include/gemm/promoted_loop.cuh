// A consumer warpgroup's loop over K for FP8 whose scales wait until the end.
//
// The tensor cores keep about 14 bits of an FP8 sum, so the larger it grows, the more they cut off each product. It is
// therefore promoted after each run of stages. A second set of fp32 totals would not fit beside the largest tile, so only
// each sum's leading 16 bits move, two to a register. The remainder, under 1/128 of the sum, stays in the accumulator.
#pragma once
#include "main_loop.cuh"

namespace kc::gemm {

enum { RUN_STAGES = 8 };

// A register pairs two sums of one row of D, 8 columns apart, so a result depends on neither the tile nor the other rows.
// The whole register stands for the upper sum's part. The lower one's bits then act as a fraction, which the remainder
// makes up for, and need no masking.
template <int COUNT>
struct LeadingBits {
    int pairs[SLABS][COUNT / 2] = {};  // left unset, the compiler would reserve them from the start

    KC_DEVICE void add_to(float (&acc)[SLABS][COUNT]) {
        each_pair(acc, [](int& pair, float& lower, float& upper) { lower += lower_part(pair), upper += __int_as_float(pair); });
    }

    KC_DEVICE void take_from(float (&acc)[SLABS][COUNT]) {
        each_pair(acc, [](int& pair, float& lower, float& upper) {
            pair = __byte_perm(__float_as_uint(lower), __float_as_uint(upper), 0x7632);
            lower -= lower_part(pair), upper -= __int_as_float(pair);
        });
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) fence_registers(acc[slab]), fence_registers(pairs[slab]);
    }

    static KC_DEVICE float lower_part(u32 pair) { return __uint_as_float(pair << 16); }

    template <class Body>
    KC_DEVICE void each_pair(float (&acc)[SLABS][COUNT], Body body) {
        enum { APART = SWAP ? 2 : 4 };
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
#pragma unroll
            for (int i = 0; i < COUNT / 2; ++i) body(pairs[slab][i], acc[slab][i + i / APART * APART], acc[slab][i + i / APART * APART + APART]);
    }
};

// One run of stages. Two warpgroups that share a large tile would both finish it at once, and leave the tensor cores idle
// while they promoted. So the second holds back its last two stages until the first has issued all of its own.
template <bool ADDS, int COUNT, class Started, class AfterTwoSteps, class AllIssued>
KC_DEVICE void multiply_run(float (&acc)[SLABS][COUNT], Ring& ring, int k_tiles, int first_row, Started started,
                            AfterTwoSteps after_two_steps, AllIssued all_issued) {
    KC_STATIC_ASSERT(STAGES >= 3, "the second warpgroup holds three stages while it waits");
    const bool takes_turns = CONSUMERS == 2 && !PINGPONG && SLABS * COUNT >= 64 && k_tiles > 2;
    const int first_held = takes_turns && first_row != 0 ? k_tiles - 2 : 0;
    const auto meet = [] { named_barrier_sync(1, 2 * WARPGROUP); };
    const auto hand_over = [&] {
        all_issued();
        if (takes_turns && first_row == 0) meet();
    };
    multiply<ADDS>(acc, ring, k_tiles, first_row, started, after_two_steps, hand_over, [&](int k_tile) { if (k_tile == first_held) meet(); });
}

// The callbacks are those of multiply(). The first two are over before the leading bits need any registers.
template <int COUNT, class Started, class AfterTwoSteps, class AllIssued>
KC_DEVICE void multiply_promoted(float (&acc)[SLABS][COUNT], Ring& ring, int k_tiles, int first_row, Started started,
                                 AfterTwoSteps after_two_steps, AllIssued all_issued) {
    int left = k_tiles;
    const auto if_last = [&] { if (left <= RUN_STAGES) all_issued(); };
    multiply_run<false>(acc, ring, min(left, RUN_STAGES), first_row, started, after_two_steps, if_last);
    LeadingBits<COUNT> leading;
#pragma unroll 1
    while (left > RUN_STAGES) {
        if (left < k_tiles) leading.add_to(acc);
        leading.take_from(acc);
        left -= RUN_STAGES;
        multiply_run<true>(acc, ring, min(left, RUN_STAGES), first_row, [] {}, [] {}, if_last);
    }
    if (left < k_tiles) leading.add_to(acc);
}

}  // namespace kc::gemm
