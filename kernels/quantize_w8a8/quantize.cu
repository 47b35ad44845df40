// Quantises a matrix to int8 or e4m3, with a scale for each row or one for all, which is either given or fitted to the values.
// A block takes one row, and keeps its first VECTORS * 8 elements for each thread in registers between finding the range and casting.
#include "gemm/row_scales.cuh"
#include "pdl.cuh"

using namespace kc;

constexpr int EACH = 8;
constexpr bool IS_INT8 = is_same<q_dtype, i8>;

struct alignas(16) Vector {
    dtype elements[EACH];
};

// Unlike fminf and fmaxf, these keep a NaN. It then reaches the scale, as int8 could not hold it.
static KC_DEVICE float least(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

static KC_DEVICE float greatest(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// The range of some values and of zero.
struct alignas(8) Range {
    float low, high;

    KC_DEVICE void add(Range other) { low = least(low, other.low), high = greatest(high, other.high); }

    KC_DEVICE void add(Vector vector) {
#pragma unroll
        for (const dtype each : vector.elements) add(Range{to_float(each), to_float(each)});
    }

    KC_DEVICE void share_in_warp() {
#pragma unroll
        for (int distance = WARP / 2; distance > 0; distance /= 2)
            add(Range{__shfl_xor_sync(~0u, low, distance), __shfl_xor_sync(~0u, high, distance)});
    }

    KC_DEVICE void share_in_block() {
        __shared__ Range of_warps[WARP];
        share_in_warp();
        if (lane_id() == 0) of_warps[threadIdx.x / WARP] = *this;
        __syncthreads();
        if (lane_id() < blockDim.x / WARP) *this = of_warps[lane_id()];
        share_in_warp();
    }
};

// Returns the nearest integer, up to 2^21 either way. Adding 1.5 * 2^23 leaves it in the low bits, faster than a conversion.
static KC_DEVICE int rounded(float x) { return __float_as_int(fminf(fmaxf(x, -0x1p21f), 0x1p21f) + 0x1.8p23f) - 0x4B400000; }

// Returns eight values, rounded to nearest and saturated.
static KC_DEVICE uint2 cast(Vector vector, float factor, int zero) {
    u32 words[2];
#pragma unroll
    for (int word = 0; word < 2; ++word) {
        float x[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = to_float(vector.elements[4 * word + i]) * factor;
#ifdef q_dtype_i8
        int whole[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) whole[i] = rounded(x[i]) + zero;
        asm("{ .reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, high; }"
            : "=r"(words[word]) : "r"(whole[0]), "r"(whole[1]), "r"(whole[2]), "r"(whole[3]));
#else
        asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
            : "=r"(words[word]) : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
#endif
    }
    return {words[0], words[1]};
}

// The first launch for one fitted scale: each block finds the range of every gridDim.x-th row.
extern "C" __global__ void __launch_bounds__(1024) w8a8_ranges(const dtype* x, i64 x_stride, int m, int k, Range* ranges) {
    allow_next_kernel();
    wait_for_previous_kernel();
    Range range{};
    for (int row = blockIdx.x; row < m; row += gridDim.x)
#pragma unroll 4
        for (int i = threadIdx.x; i < k / EACH; i += blockDim.x) range.add(reinterpret_cast<const Vector*>(x + row * x_stride)[i]);
    range.share_in_block();
    if (threadIdx.x == 0) ranges[blockIdx.x] = range;
}

// The scale is `given`, or fitted to the `range_count` ranges of the first launch, or else to the row.
extern "C" __global__ void __launch_bounds__(1024)
quantize_w8a8(const dtype* x, i64 x_stride, q_dtype* q, i64 q_stride, int k, gemm::RowValues<float> given, gemm::RowValues<int> given_zero,
              const Range* ranges, int range_count, float* scales, int* zeros) {
    const int row = blockIdx.x, count = k / EACH, first_not_held = threadIdx.x + VECTORS * blockDim.x;
    const Vector* source = reinterpret_cast<const Vector*>(x + row * x_stride);
    uint2* destination = reinterpret_cast<uint2*>(q + row * q_stride);
    allow_next_kernel();
    wait_for_previous_kernel();

    Vector held[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) held[i] = source[min(threadIdx.x + i * blockDim.x, count - 1)];
    float scale;
    int zero = 0;
    if (given.data) {
        scale = given[row];
        if (given_zero.data) zero = given_zero[row];
    } else {
        Range range{};
        if (range_count) {
            for (int i = threadIdx.x; i < range_count; i += blockDim.x) range.add(ranges[i]);
        } else {
#pragma unroll
            for (const Vector vector : held) range.add(vector);
            for (int i = first_not_held; i < count; i += blockDim.x) range.add(source[i]);
        }
        range.share_in_block();
        // The floor keeps 1 / scale finite for a row of zeros.
        const float span = zeros ? range.high - range.low : greatest(range.high, -range.low);
        scale = greatest(span, 1e-30f) / (zeros ? 255 : IS_INT8 ? 127 : 448);
        if (zeros) zero = -128 - __float2int_rn(range.low * (1 / scale));
        if (threadIdx.x == 0 && (row == 0 || !range_count)) {
            scales[row] = scale;
            if (zeros) zeros[row] = zero;
        }
    }
    const float factor = 1 / scale;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
        if (const int at = threadIdx.x + i * blockDim.x; at < count) destination[at] = cast(held[i], factor, zero);
    for (int i = first_not_held; i < count; i += blockDim.x) destination[i] = cast(source[i], factor, zero);
}
