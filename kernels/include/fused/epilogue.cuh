// The epilogue that a GEMM applies to its finished sums. A kernel ends its parameters with KC_AND_EPILOGUE, and
// KC_EPILOGUE is then the generated expression if FUSED is defined, and otherwise a NoEpilogue.
//
// An output may be the same view as a matrix input. So one warp must read an element of every input before it writes
// that element of any output, and any other read of it must be discarded.
#pragma once
#include "halves.cuh"

namespace kc::fused {

struct NoEpilogue {
    enum { FIRST_IS_D = 1, WORDS = 0 };  // a constexpr variable would become a symbol of every plain cubin

    struct Tile {
        KC_DEVICE void prefetch() {}
        KC_DEVICE void apply(float*, int, int, int) {}
    };

    KC_DEVICE void prefetch(int, int, int, int, int = 0) const {}
    KC_DEVICE float element(float acc, int, int, int = 0) const { return acc; }
    template <bool TRANSPOSED, int STRIPS, int COLUMNS, int MAX_REGISTERS, int STAGING_BYTES = 0>
    KC_DEVICE Tile tile(int, int, int, u32 = 0) const {
        return {};
    }
};

}  // namespace kc::fused

#ifndef FUSED

#define KC_AND_EPILOGUE
#define KC_EPILOGUE kc::fused::NoEpilogue()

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

// The generated epilogue. It stores every output but D, and leaves D's values for the kernel's own store.
// coord() and element() take positions in the outputs. prefetch() and tile() take those of the sums, which are HALVES times as wide.
struct Epilogue : Expression<Result> {
    KC_DEVICE TileCoord coord(int row, int column, int batch_index) const { return {batch_index, row, column, m, n}; }

    template <class Sums>
    KC_DEVICE float element(Sums acc, int row, int column, int batch_index = 0) const {
        float in[INPUTS + 1], out[OUTPUTS];
        const TileCoord here = coord(row, column, batch_index);
        each_input([&](int i, const auto& input) { in[i] = input.at(batch_index, min(row, m - 1), min(column, n - 1)); });
        compute(acc, in, out);
        each_output([&](int i, const auto& result) {
            if (i >= FIRST_IS_D && here.is_inside()) result.store(here, out[i]);
        });
        return out[0];
    }

#ifndef __HIP__
    // Prefetches a part of each input into L2. A whole warp calls it, before its main loop ends.
    KC_DEVICE void prefetch(int row, int column, int rows, int columns, int batch_index = 0) const {
        each_input([&](int, const auto& input) { input.prefetch(coord(row, column / HALVES, batch_index), rows, columns / HALVES); });
    }

    template <bool TRANSPOSED, int STRIPS, int COLUMNS, int MAX_REGISTERS, int STAGING_BYTES = 0>
    KC_DEVICE auto tile(int row, int column, int batch_index, u32 staging = 0) const {
        constexpr int FOLD = TRANSPOSED ? 1 : HALVES;
        return WarpTile<Epilogue, TRANSPOSED, STRIPS, COLUMNS / FOLD, MAX_REGISTERS, STAGING_BYTES>{*this, row, column / FOLD, batch_index, staging};
    }
#endif
};

}  // namespace kc::fused
#endif
