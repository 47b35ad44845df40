// Copies X with its columns in the order of the weight's stored rows, and its rows aligned. A block takes one row of X,
// through shared memory, so that global memory sees no scattered reads.
#include "pdl.cuh"
#include "shared.cuh"

using namespace kc;

constexpr int THREADS = 256, AT_ONCE = 4;

// With no `order`, the columns stay where they are. An index outside X gives zero.
extern "C" __global__ void __launch_bounds__(THREADS)
gemm_quant_gather(const u16* x, i64 x_stride, const uint4* order, uint2* gathered, u32 k, u32 rows) {
    u16* const row = static_cast<u16*>(__cvta_shared_to_generic(shared_base()));
    x += blockIdx.x * x_stride;
    gathered += u64(blockIdx.x) * (rows / 4);
    allow_next_kernel();
    if (order)
        for (u32 i = 8 * threadIdx.x; i < rows / 4; i += 8 * THREADS) asm volatile("prefetch.global.L2 [%0];" ::"l"(order + i));
    wait_for_previous_kernel();

    uint4 from[AT_ONCE];
    const auto look_up = [&](u32 first) {
#pragma unroll
        for (int j = 0; j < AT_ONCE; ++j) {
            const u32 i = first + j * THREADS;
            from[j] = order && i < rows / 4 ? order[i] : uint4{4 * i, 4 * i + 1, 4 * i + 2, 4 * i + 3};
        }
    };
    look_up(threadIdx.x);

    const u32 vectors = u64(x) % 16 ? 0 : k / 8;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < vectors; i += THREADS) reinterpret_cast<uint4*>(row)[i] = reinterpret_cast<const uint4*>(x)[i];
    for (u32 i = 8 * vectors + threadIdx.x; i < k; i += THREADS) row[i] = x[i];
    __syncthreads();

    const auto at = [&](u32 column) -> u32 { return column < k ? row[column] : 0; };
    for (u32 first = threadIdx.x; first < rows / 4; first += AT_ONCE * THREADS) {
#pragma unroll
        for (int j = 0; j < AT_ONCE; ++j)
            if (first + j * THREADS < rows / 4)
                gathered[first + j * THREADS] = {at(from[j].x) | at(from[j].y) << 16, at(from[j].z) | at(from[j].w) << 16};
        look_up(first + AT_ONCE * THREADS);
    }
}
