// Both GEMMs of an expert layer in one launch, on Hopper. Persistent blocks take work from one counter, so uneven experts
// even out, and the second GEMM starts on an expert as soon as the first has finished that one.
#include "multiply.cuh"
#include "tokens.cuh"
#include "weights.cuh"

using namespace kc;
using namespace kc::moe;

static KC_DEVICE void consume(const Layer& layer, const SharedMemory& shared, Counters counters, int warp) {
    Ring ring = shared.ring();
    TileWriter writer{layer, shared.staging(), warp};
    shared.each_work([&](const Work& work, const Queue& queue) {
        const TokenTable tokens = shared.tokens(queue.stage);
        shared.table_written(queue.stage).wait(queue.parity);
        // The shuffles tell the compiler that a warp's lanes agree, without which it serialises the wgmmas.
        const int count = __shfl_sync(~0u, work.count, 0), is_down = __shfl_sync(~0u, work.is_down, 0), end = __shfl_sync(~0u, work.end, 0);
        for (int tile = __shfl_sync(~0u, work.first, 0); tile < end; ++tile) {
            const RowFactors factors(layer, work, tile, warp);
            float acc[SLABS][COUNT] = {};
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab) fence_registers(acc[slab]);
            multiply(acc, ring, layer, is_down, count, warp);
            writer.write(acc, Work(work), tile, factors, tokens);
        }
        if (is_down) return;
        TileWriter::sync();
        if (threadIdx.x == 0) counters.finish(work);
    });
}

extern "C" __global__ void __launch_bounds__(moe::THREADS, RESIDENT)
moe_wgmma(const __grid_constant__ TensorMap w1, const __grid_constant__ TensorMap w2, const __grid_constant__ Layer layer, Stages stages,
          u32* counters) {
    const SharedMemory shared{stages};
    KC_ASSERT(shared_base() % 1024 == 0 && stages.bytes % 1024 == 0 && shared.end() - shared_base() <= shared_bytes());
    const int warp = warp_id(), producer = warp - MATH_WARPS;
    if (warp == 0 && elect_one()) shared.ring().init(MATH_WARPS, LOADERS * WARP);
    if (warp == 1 && elect_one()) shared.table_written(0).init(LOADERS), shared.table_written(1).init(LOADERS), shared.queue().init(MATH_WARPS + LOADERS);
    if (!PACKED && warp == 2 && elect_one()) w1.prefetch_descriptor(), w2.prefetch_descriptor();
    __syncthreads();

    if (producer >= 0) {
        if constexpr (MOVES_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
        if (producer == 0) {
            schedule(layer, shared, {counters}, w1, w2);
        } else if (producer <= LOADERS) {
            wait_for_previous_kernel();
            load_tokens(layer, shared, {counters}, producer - 1);
        }
    } else {
        if constexpr (MOVES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
        wait_for_previous_kernel();
        consume(layer, shared, {counters}, warp);
    }
}
