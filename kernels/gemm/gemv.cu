// D = A * B^T in exact fp32, for a few rows of A. B passes from global memory straight into registers.
#include "fused/epilogue.cuh"
#include "gemm/operand.cuh"
#include "pdl.cuh"
#include "sm80/cache_policy.cuh"

using namespace kc;
using fused::HALVES;
using gemm::B_TRANSPOSED;

// A thread multiplies patches of B of 4 columns by 4 of K, which are four vectors whichever axis is dense. The threads of a
// block are THREADS_N by THREADS_K patches, and neighbours lie along the dense axis.
constexpr int THREADS = WARPS * WARP, THREADS_N = TILE_N / 4, THREADS_K = THREADS / THREADS_N, STEP_K = 4 * THREADS_K;
constexpr int LANES_N = B_TRANSPOSED ? THREADS_N : 1, LANES_K = WARP / LANES_N, WARPS_K = THREADS_K / LANES_K;
constexpr int SUMS = TILE_M * 4, OUTPUT_COLUMNS = TILE_N / HALVES;

struct Patch {
    float vectors[4][4];

    // Reads the four vectors, and moves their addresses on by `step` bytes.
    KC_DEVICE void read(u64 (&addresses)[4], i64 step, CachePolicy policy) {
#pragma unroll
        for (int i = 0; i < 4; addresses[i++] += step)
            asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                         : "=f"(vectors[i][0]), "=f"(vectors[i][1]), "=f"(vectors[i][2]), "=f"(vectors[i][3])
                         : "l"(addresses[i]), "l"(policy.bits));
    }

    KC_DEVICE float dot(float4 a, int column, float sum) const {
        const float values[4] = {a.x, a.y, a.z, a.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) sum += values[i] * (B_TRANSPOSED ? vectors[i][column] : vectors[column][i]);
        return sum;
    }
};

// Adds up the sums of the lanes that share their columns, and calls store(index, total) for each. While there are several
// sums, a lane gives half of them to its partner and keeps the rest, so this takes about one shuffle for each sum.
template <int COUNT = SUMS, int DISTANCE = WARP / 2, class Store>
KC_DEVICE void sum_over_lanes(float (&sums)[SUMS], Store store, int first = 0) {
    const bool is_upper = lane_id() & DISTANCE;
    if constexpr (DISTANCE < LANES_N) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) store(first + i, sums[i]);
    } else if constexpr (COUNT == 1) {
        sums[0] += __shfl_xor_sync(~0u, sums[0], DISTANCE);
        sum_over_lanes<1, DISTANCE / 2>(sums, [&](int index, float total) { if (!is_upper) store(index, total); }, first);
    } else {
#pragma unroll
        for (int i = 0; i < COUNT / 2; ++i) {
            const float lower = sums[i], upper = sums[i + COUNT / 2];
            sums[i] = (is_upper ? upper : lower) + __shfl_xor_sync(~0u, is_upper ? lower : upper, DISTANCE);
        }
        sum_over_lanes<COUNT / 2, DISTANCE / 2>(sums, store, first + is_upper * COUNT / 2);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
gemm_gemv(gemm::BatchedMatrix<const float> a, gemm::BatchedMatrix<const float> b, gemm::BatchedMatrix<float> d,
          int m, int n, int k KC_AND_EPILOGUE) {
    __shared__ float warp_sums[WARPS_K][TILE_M][TILE_N];
    const u32 tiles_m = ceil_div(u32(m), TILE_M), tiles_n = ceil_div(u32(n), TILE_N), tile = blockIdx.x / tiles_m;
    const int batch_index = tile / tiles_n, first_row = blockIdx.x % tiles_m * TILE_M, first_column = tile % tiles_n * OUTPUT_COLUMNS;
    const int column = 4 * (B_TRANSPOSED ? threadIdx.x % THREADS_N : threadIdx.x / THREADS_K);
    const int thread_k = B_TRANSPOSED ? threadIdx.x / THREADS_N : threadIdx.x % THREADS_K;

    // Past their ends, A and B repeat their last rows. A gated tile has the gate's columns, and then the same ones of the up.
    const int b_row = column / OUTPUT_COLUMNS * (n / HALVES) + first_column + column % OUTPUT_COLUMNS;
    const int first_k = 4 * thread_k;
    u64 b_addresses[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float* vector = B_TRANSPOSED ? b.at(batch_index, min(b_row, n - 4), first_k + i) : b.at(batch_index, min(b_row + i, n - 1), first_k);
        if (first_k < k) prefetch_line(vector);
        b_addresses[i] = reinterpret_cast<u64>(vector);
    }
    const i64 b_step = STEP_K * sizeof(float) * (B_TRANSPOSED ? b.column_stride : 1);
    const CachePolicy policy(tiles_m == 1);
    const float4* a_next = reinterpret_cast<const float4*>(a.at(batch_index, first_row, first_k));
    const u32 a_pitch = a.row_stride / 4, last_row = m - 1 - first_row;
    allow_next_kernel();
    wait_for_previous_kernel();

    // The patches are a ring of registers. Each is read again as soon as it has been multiplied.
    Patch patches[STAGES];
    const auto read = [&](int stage, int at) { if (at < k) patches[stage].read(b_addresses, b_step, policy); };
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) read(stage, first_k + stage * STEP_K);
    float sums[SUMS] = {};
#pragma unroll 1
    for (int start = first_k; start < k; start += STAGES * STEP_K, a_next += STAGES * THREADS_K) {
#pragma unroll
        for (int stage = 0; stage < STAGES; ++stage) {
            const int at = start + stage * STEP_K;
            if (at >= k) break;
#pragma unroll
            for (int row = 0; row < TILE_M; ++row) {
                const float4 values = (a_next + min(u32(row), last_row) * a_pitch)[stage * THREADS_K];
#pragma unroll
                for (int j = 0; j < 4; ++j) sums[4 * row + j] = patches[stage].dot(values, j, sums[4 * row + j]);
            }
            read(stage, at + STAGES * STEP_K);
        }
    }
    sum_over_lanes(sums, [&](int index, float total) { warp_sums[thread_k / LANES_K][index / 4][column + index % 4] = total; });
    __syncthreads();

#pragma unroll 1
    for (int index = threadIdx.x; index < TILE_M * OUTPUT_COLUMNS; index += THREADS) {
        const int i = index / OUTPUT_COLUMNS, j = index % OUTPUT_COLUMNS;
        if (first_row + i >= m || first_column + j >= n / HALVES) continue;
        float totals[HALVES] = {};
#pragma unroll
        for (int warp = 0; warp < WARPS_K; ++warp)
#pragma unroll
            for (int half = 0; half < HALVES; ++half) totals[half] += warp_sums[warp][i][half * OUTPUT_COLUMNS + j];
        const float value = KC_EPILOGUE.element(fused::sums(totals, 1), first_row + i, first_column + j, batch_index);
        if (KC_EPILOGUE.FIRST_IS_D) *d.at(batch_index, first_row + i, first_column + j) = value;
    }
}
