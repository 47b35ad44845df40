// The last launch. It adds each token's rows in the order of its slots, in fp32, and zeroes the GEMMs' counters.
#include "fp8_rows.cuh"
#include "pdl.cuh"
#include "routing.cuh"

using namespace kc;
using namespace kc::moe;

constexpr int THREADS = 128, BATCH = 8;

extern "C" __global__ void __launch_bounds__(THREADS)
moe_sum(Routing routing, const uint4* rows, dtype* out, i64 out_stride, int hidden, u32* counters, int counter_count) {
    const int token = blockIdx.x, vectors = hidden / 8, vector = blockIdx.y * THREADS + threadIdx.x;
    allow_next_kernel();
    // The GEMMs let this kernel start only once all that came before the layer has finished, so the ids are ready.
    const u32 used = __ballot_sync(~0u, lane_id() < routing.top_k && routing.expert_of(token * routing.top_k + lane_id()) >= 0);
    wait_for_previous_kernel();
    if (token == 0 && blockIdx.y == 0)
        for (int i = threadIdx.x; i < counter_count; i += THREADS) counters[i] = 0;
    if (vector >= vectors) return;

    rows += i64(token) * routing.top_k * vectors + vector;
    float sums[8] = {};
    for (int first = 0; first < routing.top_k; first += BATCH) {
        Vector<dtype> parts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) parts[i].words = used >> (first + i) & 1 ? __ldcs(rows + (first + i) * vectors) : uint4{};
#pragma unroll
        for (int i = 0; i < 8 * BATCH; ++i) sums[i % 8] += parts[i / 8][i % 8];
    }
    reinterpret_cast<uint4*>(out + token * out_stride)[vector] = {pack<dtype>(sums[0], sums[1]), pack<dtype>(sums[2], sums[3]),
                                                                  pack<dtype>(sums[4], sums[5]), pack<dtype>(sums[6], sums[7])};
}
