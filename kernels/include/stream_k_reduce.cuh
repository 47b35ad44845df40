// Adds up the pieces of a tile that stream-K has cut, through global memory.
#pragma once
#include "stream_k.cuh"

namespace kc {

// Returns how many warps have arrived. The whole warp then sees what they stored before.
KC_DEVICE u32 warps_arrived(const u32* counter) {
    u32 count = 0;
    if (lane_id() == 0) asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    __syncwarp();
    return __shfl_sync(~0u, count, 0);
}

// Publishes the warp's stores, and returns how many warps arrived before it.
KC_DEVICE u32 warp_arrives(u32* counter) {
    u32 count = 0;
    __syncwarp();
    if (lane_id() == 0) asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(count) : "l"(counter) : "memory");
    __syncwarp();
    return __shfl_sync(~0u, count, 0);
}

// Adds up one warp's share of a tile, and returns whether this warp now has the total. `warp` is one of a worker's
// `warps`. Nothing waits: the last to arrive adds the pieces, always in the order of K. That is nearly always the first
// part, which is the longest, and which then need not store its own sums.
template <class Sum, int ARRAYS, int COUNT>
KC_DEVICE bool reduce_pieces(Sum (&acc)[ARRAYS][COUNT], const StreamK& plan, const Piece& piece, u32 warp, u32 warps) {
    enum { VECTORS = ARRAYS * COUNT / 4 };
    const u32 others = plan.pieces(piece.tile) - 1;
    if (others == 0) return true;
    u32* const counter = plan.arrivals + piece.tile * warps + warp;
    const auto sums_of = [&](u32 order) { return plan.sums + (plan.slot(piece.tile, order) * warps + warp) * (VECTORS * WARP) + lane_id(); };
    const auto vector = [&](int i) { return &acc[4 * i / COUNT][4 * i % COUNT]; };

    if (piece.order != 0 || warps_arrived(counter) != others) {
        float4* const own = sums_of(piece.order);
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            const Sum* v = vector(i);
            __stcg(own + i * WARP, {bit_cast<float>(v[0]), bit_cast<float>(v[1]), bit_cast<float>(v[2]), bit_cast<float>(v[3])});
        }
        if (warp_arrives(counter) != others) return false;
    }
    if (lane_id() == 0) *counter = 0;
    if (piece.order != 0) {
#pragma unroll
        for (int i = 0; i < ARRAYS * COUNT; ++i) acc[i / COUNT][i % COUNT] = -0.f;  // unlike 0, it keeps the sign of any addend
    }
#pragma unroll 1
    for (u32 order = piece.order == 0; order <= others; ++order) {
        const float4* const from = sums_of(order);
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            const float4 part = __ldcg(from + i * WARP);
            Sum* v = vector(i);
            v[0] += bit_cast<Sum>(part.x), v[1] += bit_cast<Sum>(part.y), v[2] += bit_cast<Sum>(part.z), v[3] += bit_cast<Sum>(part.w);
        }
    }
    return true;
}

}  // namespace kc
