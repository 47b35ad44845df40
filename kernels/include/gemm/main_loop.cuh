// A consumer warpgroup's loop over K for unscaled inputs, which accumulate in the tensor cores.
#pragma once
#include "layout.cuh"

namespace kc::gemm {

struct DoNothing {
    KC_DEVICE void operator()(int) const {}
};

// One stage's wgmmas stay in flight while the next are issued, so each stage is released a step late. `started` is called
// once the tensor cores have work, `after_two_steps` two steps later, and `all_issued` as soon as they are free for
// someone else. `before_step` is given the number of each step but the first. With ADDS, the accumulators are added to, and not overwritten.
template <bool ADDS = false, int COUNT, class Started, class AfterTwoSteps, class AllIssued, class BeforeStep = DoNothing>
KC_DEVICE void multiply(Sum (&acc)[SLABS][COUNT], Ring& ring, int k_tiles, int first_row, Started started, AfterTwoSteps after_two_steps,
                        AllIssued all_issued, BeforeStep before_step = {}) {
    const auto issue = [&](bool is_first) {
        const u32 stage = ring.stage;
        const Operands operands(stage, first_row);
        ring.wait();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab)
                wgmma<Operands::Kind>(acc[slab], operands.rows.at(slab * WGMMA_ROWS, step), operands.columns.at(0, step),
                                      !is_first || step > 0);
        wgmma_commit();
        ring.advance();
        return stage;
    };
    u32 previous = issue(!ADDS);
    started();
#pragma unroll 1
    for (int k_tile = 1; k_tile < k_tiles; ++k_tile) {
        before_step(k_tile);
        const u32 stage = issue(false);
        wgmma_wait<1>();
        ring.release(previous);
        previous = stage;
        if (k_tile == 2) after_two_steps();
    }
    if (k_tiles <= 2) after_two_steps();
    all_issued();
    wgmma_wait<0>();
    ring.release(previous);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) fence_registers(acc[slab]);
}

}  // namespace kc::gemm
