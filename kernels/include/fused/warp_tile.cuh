// An epilogue on the accumulators of one warp: STRIPS times 16 rows, 64 apart, by COLUMNS.
#pragma once
#include "../shared.cuh"
#include "../sm80/cp_async.cuh"
#include "../sm80/mma.cuh"
#include "operands.cuh"

namespace kc::fused {

// A patch of a 16-bit matrix on its way through shared memory. Unlike loads into registers, whose waits the compiler
// lumps together, these copies can be awaited one patch at a time.
struct StagedPatch {
    static constexpr int ROW_BYTES = 2 * PATCH_COLUMNS, BYTES = 16 * ROW_BYTES;
    u32 address;

    template <class T>
    KC_DEVICE void copy(const Matrix<T>& matrix, TileCoord coord) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) copy_async(at(8 * half + lane_id() / 4, lane_id() % 4), matrix.vector_at(coord, half), true);
    }

    template <class T>
    KC_DEVICE void decode(const Matrix<T>&, Patch& patch) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            u32 words[4];
            load_matrices(words, at(8 * half + lane_id() % 8, lane_id() / 8));
#pragma unroll
            for (int group = 0; group < 4; ++group) Pair<T>::decode(patch + 4 * group + 2 * half, words + group);
        }
    }

    KC_DEVICE u32 at(int row, int group) const { return address + swizzle<ROW_BYTES>(row * ROW_BYTES + 16 * group); }
};

// Inputs are read a few patches ahead of their use: 16-bit matrices into STAGING_BYTES bytes of shared memory, if that
// holds a patch of each, and the rest into at most MAX_REGISTERS registers. The first are read during the main loop. Only
// if none can be is the tile sent towards L2 instead: a burst of prefetches holds up the operands, and costs more than it
// saves.
//
// If TRANSPOSED, the accumulators' rows are D's columns, and inputs are read by elements.
//
// A gated epilogue leaves each result in its gate's accumulator. The up sums of a strip follow its COLUMNS gate sums or, if
// TRANSPOSED, are the last 8 of its 16 rows.
template <class Epilogue, bool TRANSPOSED, int STRIPS, int COLUMNS, int MAX_REGISTERS, int STAGING_BYTES>
struct WarpTile {
    static constexpr int INPUTS = Epilogue::INPUTS, OUTPUTS = Epilogue::OUTPUTS, NARROW = Epilogue::NARROW_MATRICES;
    static constexpr int ACROSS = ceil_div(COLUMNS, PATCH_COLUMNS), PATCHES = STRIPS * ACROSS;
    static constexpr int SLOTS = NARROW ? STAGING_BYTES / (NARROW * StagedPatch::BYTES) : 0;
    static constexpr int WORDS = Epilogue::WORDS - (SLOTS ? NARROW * Matrix<bf16>::WORDS : 0);
    static constexpr int MOST = SLOTS && SLOTS < PATCHES ? SLOTS : PATCHES;
    static constexpr int EARLY = TRANSPOSED ? 0 : WORDS * MOST <= MAX_REGISTERS ? MOST : MAX_REGISTERS / WORDS;
    static constexpr int AHEAD = EARLY > 0 ? EARLY : MOST > 1 && WORDS <= 16 ? 2 : 1;
    template <class Input>
    static constexpr bool IS_STAGED = SLOTS && (is_same<Input, Matrix<bf16>> || is_same<Input, Matrix<f16>>);

    const Epilogue& epilogue;
    int row, column, batch_index;
    u32 staging;
    u32 held[AHEAD][INPUTS + 1][PATCH_VALUES];

    // A warp that left its tile early may still have copies under way.
    KC_DEVICE ~WarpTile() {
        if (SLOTS) wait_for_copies<0>(), __syncwarp();
    }

    KC_DEVICE void prefetch() {
#pragma unroll
        for (int patch = 0; patch < EARLY; ++patch) read(patch);
#pragma unroll
        for (int strip = 0; strip < (EARLY ? 0 : STRIPS); ++strip) {
            if (TRANSPOSED)
                epilogue.prefetch(column, row + 64 * strip, COLUMNS, 16, batch_index);
            else
                epilogue.prefetch(row + 64 * strip, HALVES * column, 16, HALVES * COLUMNS, batch_index);
        }
    }

    // Applies the epilogue to at least the columns from `begin` to `end` of a strip. Calls must go through the tile in order.
    KC_DEVICE void apply(float* acc, int strip, int begin, int end) {
        const int down = row + 64 * strip + lane_id() / 4, right = column + lane_id() % 4 * 2;
        if constexpr (TRANSPOSED && HALVES == 2) {
            const int of_d = (row + 64 * strip) / 2 + lane_id() / 4;
#pragma unroll
            for (int i = begin / 2; i < end / 2; ++i)
                if (i / 2 % 2 == 0) acc[i] = epilogue.element(sums(acc + i, 2), right + i / 4 * 8 + i % 2, of_d, batch_index);
        } else if constexpr (TRANSPOSED) {
#pragma unroll
            for (int i = begin / 2; i < end / 2; ++i) acc[i] = epilogue.element(acc[i], right + i / 4 * 8 + i % 2, down + i / 2 % 2 * 8, batch_index);
        } else {
#pragma unroll
            for (int across = ceil_div(begin, PATCH_COLUMNS); across * PATCH_COLUMNS < end; ++across) {
                const int patch = strip * ACROSS + across, first = across * PATCH_VALUES;
#pragma unroll
                for (int ahead = EARLY; patch == 0 && ahead < AHEAD; ++ahead) read(ahead);
                Patch values[INPUTS + 1];
                decode(patch, values);
                if (SLOTS) read(patch + AHEAD);
#pragma unroll
                for (int i = first; i < first + PATCH_VALUES && i < COLUMNS / 2; i += 2)
                    pair(acc + i, values, i - first, epilogue.coord(down + i / 2 % 2 * 8, right + i / 4 * 8, batch_index));
                if (!SLOTS) read(patch + AHEAD);
            }
        }
    }

    // Starts reading a patch. Past the last patch it reads nothing, but the count of groups in flight stays the same.
    KC_DEVICE void read(int patch) {
        const TileCoord coord = epilogue.coord(row + 64 * (patch / ACROSS), column + patch % ACROSS * PATCH_COLUMNS, batch_index);
        int slot = patch % AHEAD * NARROW;
        if (patch < PATCHES)
            epilogue.each_input([&](int i, auto input) {
                if constexpr (IS_STAGED<decltype(input)>)
                    staged(slot++).copy(input, coord);
                else
                    input.read(held[patch % AHEAD][i], coord);
            });
        if (SLOTS) commit_copies();
    }

    KC_DEVICE void decode(int patch, Patch* values) {
        if (SLOTS) wait_for_copies<AHEAD - 1>(), __syncwarp();
        int slot = patch % AHEAD * NARROW;
        epilogue.each_input([&](int i, auto input) {
            if constexpr (IS_STAGED<decltype(input)>)
                staged(slot++).decode(input, values[i]);
            else
                input.decode(values[i], held[patch % AHEAD][i]);
        });
        if (SLOTS) __syncwarp();
    }

    KC_DEVICE StagedPatch staged(int slot) const { return {staging + slot * StagedPatch::BYTES}; }

    KC_DEVICE void pair(float* acc, const Patch* values, int index, TileCoord coord) const {
        float out[2][OUTPUTS];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            float in[INPUTS + 1];
#pragma unroll
            for (int i = 0; i < INPUTS; ++i) in[i] = values[i][index + side];
            Epilogue::compute(sums(acc + side, COLUMNS / 2), in, out[side]);
            acc[side] = out[side][0];
        }
        epilogue.each_output([&](int i, const auto& result) {
            if (i >= Epilogue::FIRST_IS_D && coord.is_inside()) store_pair(result.address(coord), out[0][i], out[1][i]);
        });
    }
};

}  // namespace kc::fused
