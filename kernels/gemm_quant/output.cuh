// Stores the accumulators of Y^T as Y. A lane's two accumulator rows are adjacent columns of Y, so a warp writes whole
// sectors straight from its registers.
#pragma once
#include "fused/epilogue.cuh"
#include "pdl.cuh"
#include "quantized.cuh"

template <class T>
struct Output {
    T* y;
    const T* bias;  // or null
    kc::i64 stride;
    int m, n;

    template <int COUNT>
    KC_DEVICE void finish(const float* acc, int first_row, int first_column, kc::fused::NoEpilogue) const {
        store<COUNT>(acc, first_row, first_column);
    }

#ifdef FUSED_GATED
    // A lane's two accumulator rows are the gate and the up of one column of Y. The bias has all the gate's values first.
    template <int COUNT, class Epilogue>
    KC_DEVICE void finish(const float* acc, int first_row, int first_column, const Epilogue& epilogue) const {
        using namespace kc;
        constexpr int BATCH = COUNT % 8 == 0 ? 4 : 2;
        const int row = first_row + lane_id() % 4 * 2, column = first_column / 2 + lane_id() / 4;
        const float gate_bias = bias_of(column), up_bias = bias_of(n / 2 + column);
#pragma unroll
        for (int first = 0; first < COUNT / 2; first += BATCH) {
            if (first_row + 4 * first >= m) break;
            const auto row_of = [&](int i) { return row + (first + i) / 2 * 8 + i % 2; };
            float values[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const float* sums = acc + (first + i) / 2 * 4 + i % 2;
                values[i] = epilogue.element(fused::Halves<float>{sums[0] + gate_bias, sums[2] + up_bias}, row_of(i), column);
            }
#pragma unroll
            for (int i = 0; i < BATCH; ++i)
                if (Epilogue::FIRST_IS_D && row_of(i) < m && column < n / 2) y[row_of(i) * stride + column] = from_float<T>(values[i]);
        }
    }
#else
    // The epilogue sees the sums with their bias. It takes 16 rows or 8 at a time, whose inputs are all read before any
    // of Y is written, so that the loads overlap.
    template <int COUNT, class Epilogue>
    KC_DEVICE void finish(const float* acc, int first_row, int first_column, const Epilogue& epilogue) const {
        using namespace kc;
        constexpr int BATCH = COUNT % 8 == 0 ? 8 : 4;
        const int row = first_row + lane_id() % 4 * 2, column = first_column + lane_id() / 4 * 2;
        const float biases[2] = {bias_of(column), bias_of(column + 1)};
#pragma unroll
        for (int first = 0; first < COUNT; first += BATCH) {
            if (first_row + 2 * first >= m) break;
            float values[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const int right = i / 2 % 2, down = 2 * first + i / 4 * 8 + i % 2;
                values[i] = epilogue.element(acc[first + i] + biases[right], row + down, column + right);
            }
            if constexpr (Epilogue::FIRST_IS_D) Output{y, nullptr, stride, m, n}.store<BATCH>(values, first_row + 2 * first, first_column);
        }
    }
#endif

    // Starts a strip's bias towards L2, so that the end of a short kernel does not wait for memory.
    KC_DEVICE void prefetch_bias(int first_column) const {
        using namespace kc;
        const int column = first_column / fused::HALVES + lane_id() * (n / 2);
        if (bias && lane_id() < fused::HALVES && column < n) prefetch_line(bias + column);
    }

    KC_DEVICE float bias_of(int column) const { return bias && column < n ? kc::to_float(bias[column]) : 0; }

    // Stores one strip, for COUNT * 2 rows of Y from `first_row`.
    template <int COUNT>
    KC_DEVICE void store(const float* acc, int first_row, int first_column) const {
        using namespace kc;
        const int row = first_row + lane_id() % 4 * 2, column = first_column + lane_id() / 4 * 2;
        if (column >= n) return;
        const bool has_second = column + 1 < n;
        const float first_bias = bias ? to_float(bias[column]) : 0;
        const float second_bias = bias && has_second ? to_float(bias[column + 1]) : 0;
        T* const corner = y + row * stride + column;
        const auto each_pair = [&](auto write) {
#pragma unroll
            for (int i = 0; i < COUNT / 2; ++i) {
                const int down = i / 2 * 8 + i % 2;
                const float* v = acc + i / 2 * 4 + i % 2;
                if (down < m - row) write(corner + down * stride, pack<T>(v[0] + first_bias, v[2] + second_bias));
            }
        };
        if (has_second && (u64(y) / sizeof(T) | stride) % 2 == 0) {
            each_pair([](T* place, u32 pair) { *reinterpret_cast<u32*>(place) = pair; });
        } else {
            each_pair([&](T* place, u32 pair) {
                place[0].bits = pair;
                if (has_second) place[1].bits = pair >> 16;
            });
        }
    }
};
