// Quantises bf16 to e4m3, with one scale for each `block_rows` x 128 elements: scale = max(amax, 1e-4) / 448.
// A block takes 128 columns of some rows, and keeps them in registers between finding the maximum and casting.
#include "numeric.cuh"
#include "pdl.cuh"

using namespace kc;

constexpr int COLUMNS = 128, EACH = 8, LANES = COLUMNS / EACH;  // a thread has EACH elements of a row
constexpr int ROWS_PER_PASS = THREADS / LANES, PASSES = ROWS / ROWS_PER_PASS;
KC_STATIC_ASSERT(block_rows == 1 || block_rows == ROWS, "a block must hold all the rows that share a scale");

static KC_DEVICE float element(const uint4& packed, int i) {
    const u32 pair = i < 2 ? packed.x : i < 4 ? packed.y : i < 6 ? packed.z : packed.w;
    return to_float(bf16{u16(pair >> i % 2 * 16)});
}

template <int WIDTH>
static KC_DEVICE float largest_among_lanes(float value) {
#pragma unroll
    for (int distance = WIDTH / 2; distance > 0; distance /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

static KC_DEVICE float largest_in_block(float value) {
    __shared__ float of_warps[THREADS / WARP];
    value = largest_among_lanes<WARP>(value);
    if (lane_id() == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    return largest_among_lanes<THREADS / WARP>(of_warps[lane_id() % (THREADS / WARP)]);
}

// Returns elements `first` to `first + 3`, rounded to nearest and saturated.
static KC_DEVICE u32 cast_four(const uint4& packed, int first, float factor) {
    u16 halves[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(halves[i])
            : "f"(element(packed, first + 2 * i + 1) * factor), "f"(element(packed, first + 2 * i) * factor));
    return halves[0] | u32(halves[1]) << 16;
}

extern "C" __global__ void __launch_bounds__(THREADS)
quantize_fp8(const bf16* x, e4m3* q, float* scales, int m, int k, i64 x_stride, i64 q_stride, i64 scales_row_stride,
             i64 scales_k_stride) {
    const u32 across = ceil_div(k, COLUMNS), k_block = blockIdx.x % across;
    const int first_row = blockIdx.x / across * ROWS + threadIdx.x / LANES, column = k_block * COLUMNS + threadIdx.x % LANES * EACH;
    allow_next_kernel();
    wait_for_previous_kernel();

    uint4 packed[PASSES];
    float largest[PASSES], overall = 0;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        const int row = first_row + pass * ROWS_PER_PASS;
        packed[pass] = row < m && column < k ? *reinterpret_cast<const uint4*>(x + row * x_stride + column) : uint4{};
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        largest[pass] = 1e-4f;
#pragma unroll
        for (int i = 0; i < EACH; ++i) largest[pass] = fmaxf(largest[pass], fabsf(element(packed[pass], i)));
        overall = fmaxf(overall, largest[pass]);
    }
    if (block_rows > 1) overall = largest_in_block(overall);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        const int row = first_row + pass * ROWS_PER_PASS;
        const float scale = (block_rows > 1 ? overall : largest_among_lanes<LANES>(largest[pass])) / 448, factor = 1 / scale;
        if (row >= m || column >= k) continue;
        *reinterpret_cast<uint2*>(q + row * q_stride + column) = {cast_four(packed[pass], 0, factor), cast_four(packed[pass], 4, factor)};
        if (row % block_rows == 0 && threadIdx.x % LANES == 0) scales[row / block_rows * scales_row_stride + k_block * scales_k_stride] = scale;
    }
}
