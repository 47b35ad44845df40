// How a block of the wgmma variant divides its warps and its shared memory.
//
// Warpgroup 0 loads: WAYS of its warps each bring one tile of every step. Each other warpgroup has 64 query rows, and
// takes the whole step. A stage has the step's K and then its V, in 16 bits, as columns of 128 swizzled bytes.
#pragma once
#include "sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

// The shared headers need these, which are tunables in the other variants. WARPS counts the loading warps.
constexpr int ROWS = CONSUMERS * kc::WGMMA_ROWS, HEADS = 1, WARPS = head_size > 128 ? 2 : 4;

#include "../pages.cuh"
#include "../softmax.cuh"

constexpr int COLUMN_BYTES = STEP_TOKENS * 128, STEP_BYTES = PADDED_HEAD / 64 * COLUMN_BYTES;

// An 8-bit cache lands in the loading warps' own rings, which come first, and is widened from there.
constexpr int DEPTH = NARROW ? 2 : STAGES;
constexpr int RING_OFFSET = NARROW ? WAYS * STAGES * STAGE_BYTES : 0;

struct Ring : Pipeline<DEPTH> {
    KC_DEVICE Ring() : Pipeline{shared_base() + RING_OFFSET + DEPTH * 2 * STEP_BYTES} {}

    KC_DEVICE u32 keys() const { return shared_base() + RING_OFFSET + stage * 2 * STEP_BYTES; }
    KC_DEVICE u32 values() const { return keys() + STEP_BYTES; }

    // Returns the barrier of a stage in a loading warp's own ring.
    KC_DEVICE Mbarrier landed(int way, int own_stage) const { return {barriers + BYTES + (way * STAGES + own_stage) * Mbarrier::BYTES}; }
};
