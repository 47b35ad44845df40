// The launch before the GEMMs. Its first blocks sort the slots by expert, and for FP8 the others each quantise a token.
#include "fp8_rows.cuh"
#include "pdl.cuh"
#include "routing.cuh"

using namespace kc;
using namespace kc::moe;

constexpr int THREADS = 512;

// Calls body(slot, expert) for the slots of a range that have an expert here, with several loads in flight.
template <class Body>
static KC_DEVICE void each_slot(const Routing& routing, int begin, int end, Body body) {
    constexpr int BATCH = 8;
    for (int first = begin + threadIdx.x; first < end; first += BATCH * THREADS) {
        int experts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) experts[i] = routing.expert_of(min(first + i * THREADS, end - 1));
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            if (first + i * THREADS < end && experts[i] >= 0) body(first + i * THREADS, experts[i]);
    }
}

static KC_DEVICE int sum_of_earlier_lanes(int value) {
    int sum = value;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2)
        if (const int other = __shfl_up_sync(~0u, sum, distance); lane_id() >= distance) sum += other;
    return sum - value;
}

// Every block counts all the slots, so none waits for another, and then places its own share. The order among an expert's
// slots is left to chance, since no row's result depends on its position.
static KC_DEVICE void sort(const Routing& routing, const Sorted& sorted, int blocks, int tile_rows) {
    extern __shared__ int counts[];
    int *const earlier = counts + routing.experts, *const first_tiles = earlier + routing.experts, *const firsts = first_tiles + routing.experts;
    for (int i = threadIdx.x; i < 2 * routing.experts; i += THREADS) counts[i] = 0;
    __syncthreads();
    const int begin = i64(routing.slots) * blockIdx.x / blocks, end = i64(routing.slots) * (blockIdx.x + 1) / blocks;
    each_slot(routing, 0, routing.slots, [&](int slot, int expert) { atomicAdd((slot < begin ? earlier : counts) + expert, 1); });
    __syncthreads();

    if (threadIdx.x < WARP) {
        const int each = ceil_div(routing.experts, WARP), first = lane_id() * each, last = min(first + each, routing.experts);
        int rows = 0, tiles = 0;
        for (int expert = first; expert < last; ++expert) {
            const int count = counts[expert] += earlier[expert];
            firsts[expert] = rows, first_tiles[expert] = tiles;
            rows += count, tiles += ceil_div(u32(count), u32(tile_rows));
        }
        const int rows_before = sum_of_earlier_lanes(rows), tiles_before = sum_of_earlier_lanes(tiles);
        for (int expert = first; expert < last; ++expert) firsts[expert] += rows_before, first_tiles[expert] += tiles_before;
        if (blockIdx.x == 0 && lane_id() == WARP - 1) *sorted.tile_count = tiles_before + tiles;
    }
    __syncthreads();

    each_slot(routing, begin, end, [&](int slot, int expert) { sorted.slots[firsts[expert] + atomicAdd(earlier + expert, 1)] = slot; });
    for (int expert = blockIdx.x + threadIdx.x * blocks; expert < routing.experts; expert += THREADS * blocks)
        for (int row = 0, tile = first_tiles[expert]; row < counts[expert]; row += tile_rows, ++tile)
            sorted.tiles[tile] = {expert, firsts[expert], counts[expert], first_tiles[expert]};
}

#ifdef weight_type_fp8
static KC_DEVICE void quantize(const Vector<dtype>* row, int vectors, uint2* quantized, float* scale) {
    __shared__ float of_warps[THREADS / WARP];
    float largest = 0;
#pragma unroll 2
    for (int i = threadIdx.x; i < vectors; i += THREADS) largest = fmaxf(largest, Vector<dtype>(row[i]).largest());
    largest = largest_among<WARP>(largest);
    if (lane_id() == 0) of_warps[threadIdx.x / WARP] = largest;
    __syncthreads();
    const Fp8Scale found(largest_among<THREADS / WARP>(of_warps[lane_id() % (THREADS / WARP)]));
#pragma unroll 2
    for (int i = threadIdx.x; i < vectors; i += THREADS) quantized[i] = found.quantize(Vector<dtype>(row[i]));
    if (threadIdx.x == 0) *scale = found.value();
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
moe_prepare(Routing routing, Sorted sorted, int sort_blocks, int tile_rows, const dtype* x, i64 x_stride, int hidden, e4m3* quantized,
            float* scales) {
    // In this order, so that the next kernel may read the caller's tensors without waiting for this one.
    wait_for_previous_kernel();
    allow_next_kernel();
    if (blockIdx.x < sort_blocks) return sort(routing, sorted, sort_blocks, tile_rows);
#ifdef weight_type_fp8
    const i64 token = blockIdx.x - sort_blocks;
    quantize(reinterpret_cast<const Vector<dtype>*>(x + token * x_stride), hidden / 8, reinterpret_cast<uint2*>(quantized + token * hidden),
             scales + token);
#endif
}
