// What a GEMM does to its finished sums. A kernel ends its parameters with KC_AND_EPILOGUE, and KC_EPILOGUE is then the
// generated expression if FUSED is defined, and otherwise nothing at all.
#pragma once
#include "../common.cuh"

namespace kc::fused {

struct Nothing {
    enum : bool { FIRST_IS_D = true };  // a constexpr variable would become a symbol of every plain cubin

    KC_DEVICE void prefetch(int, int, int, int) const {}
    KC_DEVICE float element(float acc, int, int) const { return acc; }
    template <bool TRANSPOSED, int COUNT>
    KC_DEVICE void fragment(float*, int, int) const {}
};

}  // namespace kc::fused

#ifndef FUSED

#define KC_AND_EPILOGUE
#define KC_EPILOGUE kc::fused::Nothing()

#else
#include "operands.cuh"
#include "operations.cuh"

#define KC_AND_EPILOGUE , const kc::fused::Epilogue kc_epilogue
#define KC_EPILOGUE kc_epilogue

namespace kc::fused {

#include "fused_expression.cuh"

// Each method stores every output but D, and leaves D's values for the kernel's own store.
struct Epilogue : Expression<Result> {
    KC_DEVICE float element(float acc, int row, int column) const {
        float in[INPUTS + 1], out[OUTPUTS];
        const Place place{row, column, m, n};
        each_input([&](int i, const auto& input) { in[i] = input.at(min(row, m - 1), min(column, n - 1)); });
        compute(acc, in, out);
        each_output([&](int i, const auto& result) {
            if (i >= FIRST_IS_D && place.is_inside()) result.store(place, out[i]);
        });
        return out[0];
    }

#ifndef __HIP__
    // By a warp, while its main loop runs.
    KC_DEVICE void prefetch(int row, int column, int rows, int columns) const {
        each_input([&](int, const auto& input) { input.prefetch({row, column, m, n}, rows, columns); });
    }

    // A warp's 16 rows of accumulators. If TRANSPOSED, those are columns of D.
    template <bool TRANSPOSED, int COUNT>
    KC_DEVICE void fragment(float* acc, int row, int column) const {
        const int down = lane_id() / 4, right = lane_id() % 4 * 2;
        if constexpr (TRANSPOSED) {
#pragma unroll
            for (int i = 0; i < COUNT; ++i) acc[i] = element(acc[i], column + i / 4 * 8 + right + i % 2, row + down + i / 2 % 2 * 8);
        } else {
#pragma unroll
            for (int first = 0; first < COUNT; first += PATCH_VALUES) {
                // The branch also keeps the compiler from starting all the tile's loads at once, and spilling to hold them.
                if (first % (INPUTS > 2 ? PATCH_VALUES : 2 * PATCH_VALUES) == 0 && column + 2 * first >= n) break;
                Patch patches[INPUTS + 1];
                each_input([&](int i, const auto& input) { input.load(patches[i], {row, column + 2 * first, m, n}); });
#pragma unroll
                for (int i = first; i < first + PATCH_VALUES && i < COUNT; i += 2)
                    pair(acc + i, patches, i - first, {row + down + i / 2 % 2 * 8, column + i / 4 * 8 + right, m, n});
            }
        }
    }

    KC_DEVICE void pair(float* acc, const Patch* patches, int index, Place place) const {
        float out[2][OUTPUTS];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            float in[INPUTS + 1];
#pragma unroll
            for (int i = 0; i < INPUTS; ++i) in[i] = patches[i][index + side];
            compute(acc[side], in, out[side]);
            acc[side] = out[side][0];
        }
        each_output([&](int i, const auto& result) {
            if (i >= FIRST_IS_D && place.is_inside()) result.store(place, out[0][i], out[1][i]);
        });
    }
#endif
};

}  // namespace kc::fused
#endif
