// Split-K through global memory, for any target: the last block to arrive adds up the parts, in a fixed order.
#pragma once
#include "common.cuh"

namespace kc {

// Counts one of `count` arrivals, and returns how many came before it. The last leaves the counter at zero. Barriers before
// and after it extend its release and its acquire to the threads that they join.
KC_DEVICE u32 arrive(u32* counter, u32 count) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(counter), "r"(count - 1) : "memory");
    return earlier;
}

// Returns whether this block is the last of `blocks` to arrive. If so, it sees all that the others wrote before they arrived,
// and the counter is zero again. No block waits for another.
KC_DEVICE bool arrives_last(u32* counter, u32 blocks) {
    __syncthreads();
    u32 earlier = 0;
    if (threadIdx.x == 0) earlier = arrive(counter, blocks);
    return __syncthreads_or(threadIdx.x == 0 && earlier == blocks - 1);
}

// `parts` has room for the accumulators of all `blocks` that share this tile. Returns whether this block has the total.
// `Vector` is four of `Sum`.
template <int THREADS, int VECTORS, class Sum, class Vector>
KC_DEVICE bool reduce_over_workspace(Sum (&acc)[VECTORS][4], Vector* parts, u32* counter, u32 part, u32 blocks) {
    parts += threadIdx.x;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
        __stcg(parts + (part * VECTORS + i) * THREADS, Vector{acc[i][0], acc[i][1], acc[i][2], acc[i][3]});
    if (!arrives_last(counter, blocks)) return false;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) acc[i][0] = acc[i][1] = acc[i][2] = acc[i][3] = 0;
#pragma unroll 1
    for (u32 from = 0; from < blocks; ++from) {
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            const Vector v = __ldcg(parts + (from * VECTORS + i) * THREADS);
            acc[i][0] += v.x, acc[i][1] += v.y, acc[i][2] += v.z, acc[i][3] += v.w;
        }
    }
    return true;
}

}  // namespace kc
