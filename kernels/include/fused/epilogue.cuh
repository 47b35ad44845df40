// What a GEMM does to its finished sums. A kernel ends its parameters with KC_AND_EPILOGUE, and KC_EPILOGUE is then the
// generated expression if FUSED is defined, and otherwise nothing at all. `layer` is the member of a batch.
#pragma once
#include "../common.cuh"

namespace kc::fused {

struct Nothing {
    enum { FIRST_IS_D = 1, WORDS = 0 };  // a constexpr variable would become a symbol of every plain cubin

    struct Tile {
        KC_DEVICE void prefetch() {}
        KC_DEVICE void apply(float*, int, int, int) {}
    };

    KC_DEVICE void prefetch(int, int, int, int, int = 0) const {}
    KC_DEVICE float element(float acc, int, int, int = 0) const { return acc; }
    template <bool TRANSPOSED, int STRIPS, int COLUMNS, int ROOM, int SHARED_ROOM = 0>
    KC_DEVICE Tile tile(int, int, int, u32 = 0) const {
        return {};
    }
};

}  // namespace kc::fused

#ifndef FUSED

#define KC_AND_EPILOGUE
#define KC_EPILOGUE kc::fused::Nothing()

#else
#include "operands.cuh"
#include "operations.cuh"
#ifndef __HIP__
#include "warp_tile.cuh"
#endif

#define KC_AND_EPILOGUE , const kc::fused::Epilogue kc_epilogue
#define KC_EPILOGUE kc_epilogue

namespace kc::fused {

#include "fused_expression.cuh"

// It stores every output but D, and leaves D's values for the kernel's own store.
struct Epilogue : Expression<Result> {
    KC_DEVICE Place place(int row, int column, int layer) const { return {layer, row, column, m, n}; }

    KC_DEVICE float element(float acc, int row, int column, int layer = 0) const {
        float in[INPUTS + 1], out[OUTPUTS];
        const Place here = place(row, column, layer);
        each_input([&](int i, const auto& input) { in[i] = input.at(layer, min(row, m - 1), min(column, n - 1)); });
        compute(acc, in, out);
        each_output([&](int i, const auto& result) {
            if (i >= FIRST_IS_D && here.is_inside()) result.store(here, out[i]);
        });
        return out[0];
    }

#ifndef __HIP__
    // By a warp, into L2, while its main loop runs.
    KC_DEVICE void prefetch(int row, int column, int rows, int columns, int layer = 0) const {
        each_input([&](int, const auto& input) { input.prefetch(place(row, column, layer), rows, columns); });
    }

    template <bool TRANSPOSED, int STRIPS, int COLUMNS, int ROOM, int SHARED_ROOM = 0>
    KC_DEVICE auto tile(int row, int column, int layer, u32 staging = 0) const {
        return WarpTile<Epilogue, TRANSPOSED, STRIPS, COLUMNS, ROOM, SHARED_ROOM>{*this, row, column, layer, staging};
    }
#endif
};

}  // namespace kc::fused
#endif
