// Decode attention on Hopper for many query rows to a KV head, as large groups and speculative decoding have. Up to 128
// rows share each tile, and wgmma reads it straight from shared memory.
#include "merge.cuh"
#include "pdl.cuh"
#include "producer.cuh"
#include "../unowned_queries.cuh"

constexpr int BLOCK_THREADS = (CONSUMERS + 1) * WARPGROUP;

// A lane of a scheduler has 512 registers for one warp of each warpgroup of each resident block.
constexpr int RESIDENT = CONSUMERS == 1 && 3 * HEAD / 4 + STEP_TOKENS / 2 <= 128 ? 2 : 1;
constexpr bool MOVES_REGISTERS = CONSUMERS * RESIDENT > 1;
constexpr int PRODUCER_REGISTERS = 72, CONSUMER_REGISTERS = RESIDENT == 2 ? 184 : 216;

static KC_DEVICE void consume(const Arguments& args, const RowMerger& merger) {
    auto [range, work] = find_assignment(args);
    // The shuffle tells ptxas that all lanes have the same range. Without it, some configs spill.
    for (u32* value : {&range.size, &range.begin, &range.end}) *value = __shfl_sync(~0u, *value, 0);
    if constexpr (ragged_q) zero_unowned_queries(args, merger.out, merger.lse, own_row(0) / 16, 4 * CONSUMERS);
    Ring ring;
    for (u32 position = range.begin; position < range.end; work.advance(args, 0)) {
        const u32 start = position - work.step, steps = work.visible.steps(), stop = min(start + steps, range.end);
        const RowQueries queries(args, work.request);
        if (stop < range.end) RowQueries::prefetch(args, work.request + 1);
        RowAttention attention;
#pragma unroll 1
        for (; position < stop; ++position, ++work.step, ring.advance()) {
            ring.wait();
            attention.add_step(args, queries, work, ring);
            ring.release(ring.stage);
        }
        if constexpr (with_v_scales) attention.scale_output(queries.value_scale);
        merger.merge(attention, range.split_request(work.request, start, steps));
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT)
attention_wgmma(const __grid_constant__ Arguments args, Element* out, float* lse, float4* parts, u32* arrivals,
                const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map, u32 prefetched_steps) {
    const int warp = warp_id();
    if (warp == 0 && elect_one()) {
        for (int i = 0; NARROW && i < WAYS * STAGES; ++i) Ring().landed(i / STAGES, i % STAGES).init(1);
        Ring().init(4 * CONSUMERS, WAYS - 1);
        k_map.prefetch_descriptor(), v_map.prefetch_descriptor();
    }
    __syncthreads();

    if (warp < 4) {
        if constexpr (MOVES_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
        if (warp >= WAYS) return;
        const Producer producer{args, k_map, v_map, warp};
        if (prefetched_steps) producer.prefetch(prefetched_steps);
        wait_for_previous_kernel();
        producer.run();
        allow_next_kernel();
    } else {
        if constexpr (MOVES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
        wait_for_previous_kernel();
        consume(args, RowMerger{args, out, lse, parts, arrivals});
    }
}
