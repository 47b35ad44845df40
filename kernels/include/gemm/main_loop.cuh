// A consumer warpgroup's loop over K for 16-bit inputs, which accumulate in the tensor cores.
#pragma once
#include "layout.cuh"

namespace kc::gemm {

// One stage's wgmmas stay in flight while the next are issued, so each stage is released a step late. `all_issued` is
// called as soon as the tensor cores are free for someone else.
template <class Callback>
KC_DEVICE void multiply(Accumulators& acc, Ring& ring, int k_tiles, int first_row, Callback all_issued) {
    u32 previous = 0;
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring.advance()) {
        const Operands operands(ring.stage, first_row);
        ring.wait();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 4 * BOXES; ++step) {
            const u32 offset = step / 4 * BOX_BYTES + step % 4 * WGMMA_K_BYTES;
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab)
                wgmma<Input>(acc[slab], operands.rows.at(offset + slab * WGMMA_ROWS * 128), operands.columns.at(offset),
                             k_tile > 0 || step > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (k_tile > 0) ring.release(previous);
        previous = ring.stage;
    }
    all_issued();
    wgmma_wait<0>();
    ring.release(previous);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) pin(acc[slab]);
}

}  // namespace kc::gemm
