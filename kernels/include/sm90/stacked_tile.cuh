// A tile of a weight whose two halves lie one after the other, which TMA arranges so that a thread's accumulators have the
// same rows of both.
#pragma once
#include "tma.cuh"

namespace kc {

// It takes the place of a SharedTile of ROWS rows, and has ROWS / 2 of each half. The tensor map's axes and its box are:
//
//   Order        In shared memory              Axes                               Box
//   halves       all of one, then the other    batch, 1, half, row, K             1, 1, 2 / SHARERS, ROWS / 2, K
//   transposed   the same, in boxes of 64      batch, 1, half, K, row             1, 1, 1, 64, 64
//   by_eights    8 rows of each in turn        batch, row / 8, half, row % 8, K   1, ROWS / 16 / SHARERS, 2, 8, K
enum class Stacking { halves, transposed, by_eights };

template <int ROWS, int SHARERS, Stacking ORDER>
struct StackedTile {
    static constexpr int BYTES = ROWS * 128;
    KC_STATIC_ASSERT(ORDER != Stacking::transposed || ROWS % 128 == 0, "each half must be whole boxes of 64");
    const TensorMap& map;
    int position;  // this block's, among the sharers
    u16 ranks;

    // Returns the row of the weight that a row of the tile holds. `first` is the tile's position, as for load().
    static KC_DEVICE int source_row(int first, int row, int half_rows) {
        if constexpr (ORDER == Stacking::by_eights) return row / 8 % 2 * half_rows + first / 2 + row / 16 * 8 + row % 8;
        return row / (ROWS / 2) * half_rows + first / 2 + row % (ROWS / 2);
    }

    // `row` counts the rows of both halves that earlier tiles hold.
    template <class... Policy>
    KC_DEVICE void load(u32 destination, int row, int column, Mbarrier done, int batch_index, Policy... policy) const {
        each_box(position, row / 2, column, batch_index, [&](int offset, TensorMap::Corner corner) {
            if constexpr (SHARERS == 1)
                map.load(destination + offset, corner, done, policy...);
            else
                map.multicast(destination + offset, corner, done, ranks, policy...);
        });
    }

    KC_DEVICE void load_alone(u32 destination, int row, int column, Mbarrier done, int batch_index) const {
#pragma unroll
        for (int share = 0; share < SHARERS; ++share)
            each_box(share, row / 2, column, batch_index, [&](int offset, TensorMap::Corner corner) { map.load(destination + offset, corner, done); });
    }

    KC_DEVICE void prefetch(int row, int column, int batch_index) const {
        each_box(position, row / 2, column, batch_index, [&](int, TensorMap::Corner corner) { map.prefetch(corner); });
    }

    template <class F>
    static KC_DEVICE void each_box(int share, int row, int column, int batch_index, F f) {
        if constexpr (ORDER == Stacking::halves) {
            f(share * BYTES / 2, {batch_index, 0, share, row, column});
        } else if constexpr (ORDER == Stacking::by_eights) {
            f(share * BYTES / 2, {batch_index, row / 8 + share * ROWS / 32, 0, 0, column});
        } else {
#pragma unroll
            for (int box = 0; box < ROWS / 64 / SHARERS; ++box) {
                const int half = share + box / (ROWS / 128), first = box % (ROWS / 128) * 64;
                f(half * BYTES / 2 + first * 128, {batch_index, 0, half, column, row + first});
            }
        }
    }
};

}  // namespace kc
