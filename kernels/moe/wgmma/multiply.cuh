// A consumer warpgroup's loops over K. Each adds to the first USED accumulators of a slab, which hold 2 * USED tokens.
#pragma once
#include "block.cuh"
#include "sm90/quantized_loop.cuh"

namespace kc::moe {

constexpr int STEPS = 128 / WGMMA_K_BYTES;

// Returns a descriptor's offset for a step of a slab of the weights.
KC_DEVICE u32 weights_at(int warp, int slab, int step) { return X_BYTES + (warp / 4 * SLABS + slab) * WGMMA_ROWS * 128 + step * WGMMA_K_BYTES; }

// One stage's wgmmas stay in flight while the next are issued, so each stage is released a step late.
template <int USED>
KC_DEVICE void multiply_dense(float (&acc)[SLABS][COUNT], Ring& ring, int k_tiles, int warp) {
    const auto issue = [&] {
        const u32 used = ring.stage;
        const Descriptor stage(shared_base() + ring.offset());
        ring.wait();
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < STEPS * SLABS; ++i)
            wgmma<Input>(first_registers<USED>(acc[i % SLABS]), stage.at(weights_at(warp, i % SLABS, i / SLABS)), stage.at(i / SLABS * WGMMA_K_BYTES), true);
        wgmma_commit();
        ring.advance();
        return used;
    };
    u32 previous = issue();
#pragma unroll 1
    for (int k_tile = 1; k_tile < k_tiles; ++k_tile) {
        const u32 used = issue();
        wgmma_wait<1>();
        ring.release(previous);
        previous = used;
    }
    wgmma_wait<0>();
    ring.release(previous);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) fence_registers(first_registers<USED>(acc[slab]));
}

// The tensor cores sum only as much of K as shares its scales, and each sum is scaled into an fp32 total. In the first GEMM a
// token has one scale, which is left to the epilogue, as the scales of a weight's channels are.
template <int USED, bool IS_DOWN>
KC_DEVICE void multiply_fp8(float (&acc)[SLABS][COUNT], Ring& ring, int k_tiles, int warp, bool per_channel) {
    constexpr int SUMS = IS_DOWN ? CHAINS : 1, CHAIN_STEPS = STEPS / SUMS;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring.advance()) {
        const u32 address = shared_base() + ring.offset();
        const Descriptor stage(address);
        ring.wait();
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            float sums[SUMS][USED];
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < STEPS; ++step)
                wgmma<Input>(sums[step / CHAIN_STEPS], stage.at(weights_at(warp, slab, step)), stage.at(step * WGMMA_K_BYTES), step % CHAIN_STEPS > 0);
            wgmma_commit();
            const float2 of_rows = per_channel ? float2{1, 1} : load_shared_float2(address + WEIGHT_SCALES + 32 * (warp / 4 * SLABS + slab) + 8 * (warp % 4));
            wgmma_wait<0>();
            if (!IS_DOWN && slab == SLABS - 1) ring.release(ring.stage);
#pragma unroll
            for (int chain = 0; chain < SUMS; ++chain) {
                fence_registers(sums[chain]);
#pragma unroll
                for (int first = 0; first < USED; first += 4) {
                    float2 factors = of_rows;
                    if constexpr (IS_DOWN) {  // both rows have the same scale
                        const float2 of_tokens = load_shared_float2(address + TOKEN_SCALES + 4 * (chain * TILE_M + 2 * first + lane_id() % 4 * 2));
                        factors = {of_tokens.x * of_rows.x, of_tokens.y * of_rows.x};
                    }
#pragma unroll
                    for (int i = 0; i < 4; ++i) acc[slab][first + i] += sums[chain][first + i] * ((IS_DOWN ? i % 2 : i / 2) ? factors.y : factors.x);
                }
            }
            fence_registers(first_registers<USED>(acc[slab]));  // or the compiler may put these off, and need more sums
        }
        if constexpr (IS_DOWN) __syncwarp(), ring.release(ring.stage);
    }
}

// Runs the loop that suits the weights, for the fewest tokens that hold the tile's.
template <int TOKENS = TOKEN_STEP>
KC_DEVICE void multiply(float (&acc)[SLABS][COUNT], Ring& ring, const Layer& layer, bool is_down, int tokens, int warp) {
    if constexpr (TOKENS < TILE_M)
        if (tokens > TOKENS) return multiply<TOKENS + TOKEN_STEP>(acc, ring, layer, is_down, tokens, warp);
    const Gemm& gemm = is_down ? layer.down : layer.up;
    const int k_tiles = ceil_div(gemm.k, TILE_K);
    if constexpr (PACKED) {
        constexpr int BATCH = SLABS == 1 && COUNT + 88 <= CONSUMER_REGISTERS ? 4 : 2;
        with_fragment(gemm.packing, [&](auto fragment) {
            multiply_packed<Element, typename decltype(fragment)::type, BATCH, TOKENS / 2>(acc, ring, k_tiles, block_bytes(gemm.packing), gemm.packing, warp);
        });
    } else if constexpr (!FP8) {
        multiply_dense<TOKENS / 2>(acc, ring, k_tiles, warp);
    } else if (is_down) {
        multiply_fp8<TOKENS / 2, true>(acc, ring, k_tiles, warp, layer.per_channel);
    } else {
        multiply_fp8<TOKENS / 2, false>(acc, ring, k_tiles, warp, layer.per_channel);
    }
}

}  // namespace kc::moe
