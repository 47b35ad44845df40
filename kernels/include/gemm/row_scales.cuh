// The scales of a W8A8 GEMM, which has one for each row of A (a token) and each row of B (a channel). They apply to the
// finished sums: D = a_scale * b_scale * (sum - a_zero * b_sum) + bias.
#pragma once
#include "../numeric.cuh"

namespace kc::gemm {

// One value for each row or, with a stride of 0, one for all.
template <class T>
struct RowValues {
    const T* data;
    i64 stride;

    KC_DEVICE T operator[](int row) const { return data[row * stride]; }
};

// A row past the end reads as the last one.
template <class Output>
struct RowScales {
    RowValues<float> a_scales, b_scales;
    RowValues<Output> bias;              // may be null
    RowValues<int> a_zeros, b_sums;  // read only if there are zero points
    int m, n;

    KC_DEVICE float token_scale(int row) const { return a_scales[min(row, m - 1)]; }
    KC_DEVICE int token_zero(int row) const { return a_zeros[min(row, m - 1)]; }
    KC_DEVICE int channel_sum(int row) const { return b_sums[min(row, n - 1)]; }

    // Returns a channel's scale and bias.
    KC_DEVICE float2 channel(int row) const {
        row = min(row, n - 1);
        return {b_scales[row], to_float(bias.data ? bias[row] : Output{})};
    }
};

// This wraps around as the tensor cores do, so it is exact whenever the result fits.
KC_DEVICE int without_zero_point(int sum, int token_zero, int channel_sum) { return u32(sum) - u32(token_zero) * u32(channel_sum); }

KC_DEVICE float scaled(float sum, float token_scale, float2 channel) { return fmaf(sum * token_scale, channel.x, channel.y); }

}  // namespace kc::gemm
