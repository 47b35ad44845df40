// A warp's product of one block of packed weights, which are decoded in registers as the A operand of mma.sync.
// A stage has the activations in two boxes of 64 swizzled columns, and then one block of each panel.
#pragma once
#include "../quantized.cuh"
#include "../shared.cuh"
#include "mma.cuh"

namespace kc {

// `acc` has, for each of the warp's SLABS panels, a fragment for every 8 rows of the activations.
template <class T, class Fragment, int SLABS, int COUNT>
KC_DEVICE void multiply_packed_block(float (&acc)[COUNT][4], u32 stage, u32 block_bytes, const Packing& packing, int warp) {
    constexpr int FRAGMENTS = COUNT / SLABS, BOX_BYTES = FRAGMENTS * 8 * 128;
    const u32 panels = stage + 2 * BOX_BYTES + warp / 4 * SLABS * block_bytes;
    Fragment packed[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) packed[slab].load(panels + slab * block_bytes, warp % 4, packing);
#pragma unroll
    for (int step = 0; step < BLOCK_STEPS; step += 2) {
        u32 a[SLABS][2][4];
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) packed[slab].decode(a[slab][0], step), packed[slab].decode(a[slab][1], step + 1);
        const u32 x = stage + step / 4 * BOX_BYTES + swizzle<128>(lane_id() % 8 * 128 + step % 4 * 32 + lane_id() / 8 * 16);
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
            u32 b[4];  // 8 rows of X, for both steps
            load_matrices(b, x + j * 8 * 128);
#pragma unroll
            for (int i = 0; i < 2 * SLABS; ++i)
                mma<T>(acc[i % SLABS * FRAGMENTS + j], a[i % SLABS][i / SLABS], b[i / SLABS * 2], b[i / SLABS * 2 + 1]);
        }
    }
}

}  // namespace kc
