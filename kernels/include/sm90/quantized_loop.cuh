// A warpgroup's loop over K for packed weights, which are decoded in registers and enter wgmma as its A operand.
// A stage has the activations in two boxes of 64 columns, and then one block of each panel.
#pragma once
#include "../quantized.cuh"
#include "wgmma.cuh"

namespace kc {

// Adds `count` blocks of one width to the first USED accumulators of each slab. A batch of BATCH steps is decoded while the
// one before is multiplied. Nothing is in flight when the loop goes round: ptxas would keep those operands' registers, for
// every width, through the whole kernel.
template <class T, class Fragment, int BATCH, int USED, int SLABS, int COUNT, class Ring>
KC_DEVICE void multiply_packed(float (&acc)[SLABS][COUNT], Ring& ring, int count, u32 block_bytes, const Packing& packing, int warp) {
    constexpr int BOX_BYTES = 2 * COUNT * 128;
    const u32 panels = shared_base() + 2 * BOX_BYTES + warp / 4 * SLABS * block_bytes;
    Fragment packed[SLABS];
    u32 fragments[2][BATCH * SLABS][4];
    const auto decode = [&](int first) {
#pragma unroll
        for (int i = 0; i < BATCH * SLABS; ++i) {
            u32 (&a)[4] = fragments[first / BATCH % 2][i];
            packed[i % SLABS].decode(a, first + i / SLABS);
            asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]));  // keeps it before the fence
        }
    };
    const auto begin_block = [&] {
        ring.wait();
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) packed[slab].load(panels + ring.offset() + slab * block_bytes, warp % 4, packing);
        decode(0);
    };

    begin_block();
#pragma unroll 1
    do {
        const Descriptor x(shared_base() + ring.offset());
#pragma unroll
        for (int first = 0; first < BLOCK_STEPS; first += BATCH) {
            if (first > 0) decode(first);
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < BATCH * SLABS; ++i) {
                const int step = first + i / SLABS;
                wgmma<T>(first_registers<USED>(acc[i % SLABS]), fragments[first / BATCH % 2][i],
                         x.at(step / 4 * BOX_BYTES + step % 4 * WGMMA_K_BYTES), true);
            }
            wgmma_commit();
            if (first > 0) wgmma_wait<1>();
        }
        const u32 used = ring.stage;
        ring.advance();
        if (--count > 0) begin_block();
        wgmma_wait<0>();
        ring.release(used);
    } while (count > 0);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) fence_registers(first_registers<USED>(acc[slab]));
}

}  // namespace kc
