// Loads of a tile that may reach past a matrix's last row. TMA would fill the rest with zeros, but takes more than twice as
// long over such a row as over a real one, and the block that has them holds up its wave.
#pragma once
#include "pipeline.cuh"

namespace kc {

// A SharedTile that loads only the rows that exist. The others keep whatever the stage held, so their sums must not be used.
// At most one slice of a matrix is partly filled. `tail` is the tile's tensor map with a box of that many rows.
template <int ROWS, int SHARERS>
struct ClippedTile {
    using Whole = SharedTile<ROWS, SHARERS>;
    const int own_rows;  // from the start of this block's slice to the matrix's end
    const u32 bytes;     // what all the sharers load
    const Whole tile;

    // `rows_left` counts from the tile's first row, and is negative for a tile that only fills its cluster.
    KC_DEVICE ClippedTile(const Whole& whole, const TensorMap& tail, int rows_left)
        : own_rows(rows_left - whole.position * Whole::SLICE), bytes(128 * min(max(rows_left, 0), ROWS)),
          tile{own_rows < Whole::SLICE ? tail : whole.map, whole.position, whole.ranks} {}

    template <class... Arguments>
    KC_DEVICE void load(Arguments... arguments) const {
        if (own_rows > 0) tile.load(arguments...);
    }

    template <class... Arguments>
    KC_DEVICE void prefetch(Arguments... arguments) const {
        if (own_rows > 0) tile.prefetch(arguments...);
    }
};

// Returns the tile to load. Only a SharedTile is clipped, and not one so small that the second tensor map would cost more.
template <class Tile>
KC_DEVICE Tile clipped(const Tile& whole, const TensorMap&, int) { return whole; }

template <int ROWS, int SHARERS>
KC_DEVICE auto clipped(const SharedTile<ROWS, SHARERS>& whole, const TensorMap& tail, int rows_left) {
    if constexpr (ROWS < 48)
        return whole;
    else
        return ClippedTile<ROWS, SHARERS>(whole, tail, rows_left);
}

// Returns the bytes that a tile's barrier must expect.
template <class Tile>
KC_DEVICE u32 loaded_bytes(const Tile&) { return Tile::BYTES; }

template <int ROWS, int SHARERS>
KC_DEVICE u32 loaded_bytes(const ClippedTile<ROWS, SHARERS>& tile) { return tile.bytes; }

// Returns the tensor map that a tile's loads use.
template <class Tile>
KC_DEVICE const TensorMap& map_of(const Tile& tile) { return tile.map; }

template <int ROWS, int SHARERS>
KC_DEVICE const TensorMap& map_of(const ClippedTile<ROWS, SHARERS>& tile) { return tile.tile.map; }

template <int ROWS, int SHARERS, bool TRANSPOSED>
KC_DEVICE const TensorMap& map_of(const BoxedTile<ROWS, SHARERS, TRANSPOSED>& tile) { return tile.box.map; }

}  // namespace kc
