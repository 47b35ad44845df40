// Which tiles a block computes. Blocks are persistent: each cluster takes every (grid / cluster)th tile.
//
// A schedule's next() gives the block's tiles in turn. Every role of a block runs its own copy, and the blocks of a
// cluster get the same number of tiles, even if some lie outside the matrix. An EARLY tile is a guess, made while the
// previous kernel runs.
#pragma once
#include "../scheduler.cuh"
#include "layout.cuh"

namespace kc::gemm {

struct Tile {
    int m, n;              // its first row of A, and of B
    bool is_slice;         // it has only SLICE rows of B, and so have all that follow
    int m_end;             // where the rows that matter end
    int layer, group;      // which matrix of A and D, and of B
    bool shares_b = true;  // the cluster's other tile along M has the same group
};

using ClusterRaster = Raster<TILE_M * CLUSTER_M, TILE_N * CLUSTER_N>;

// The block's place in the grid. A cluster that splits K has one tile, and no multicast.
struct Cursor {
    u32 turn, step;
    u32 whole = ~0u;  // how many tiles are not sliced

    KC_DEVICE explicit Cursor(int splits = 1) : turn(blockIdx.x / (BLOCKS * splits)), step(gridDim.x / (BLOCKS * splits)) {}

    static KC_DEVICE int rank_m() { return blockIdx.x % CLUSTER_M; }
    static KC_DEVICE int rank_n() { return blockIdx.x / CLUSTER_M % CLUSTER_N; }

    // A slice takes more than its share of a tile's time, so slicing pays only if it halves a block's work.
    KC_DEVICE void slice_last_wave(u32 tiles) {
        if (tiles % step * SLICES <= SLICES / 2 * step) whole = tiles - tiles % step;
    }

    KC_DEVICE bool is_slice() const { return SLICED && turn >= whole; }
    KC_DEVICE u32 index() const { return is_slice() ? whole + (turn - whole) / SLICES : turn; }

    // The block's part of the raster's tile `index() - skipped`, with only its place filled in. Moves on to the next.
    KC_DEVICE Tile take(const ClusterRaster& raster, u32 skipped = 0) {
        const TileIndex at = raster[index() - skipped];
        const int within = is_slice() ? (turn - whole) % SLICES * SLICE : 0;
        const Tile tile{(at.m * CLUSTER_M + rank_m()) * TILE_M, (at.n * CLUSTER_N + rank_n()) * TILE_N + within, is_slice()};
        turn += step;
        return tile;
    }
};

// Every tile of each matrix of a batch.
struct DenseSchedule {
    static constexpr bool READS_MEMORY = false;  // so it cannot start until the previous kernel is done
    static constexpr bool TILES_OVERLAP = false;  // rows past m_end belong to another tile
    ClusterRaster raster;
    Cursor cursor;
    int batch, m;

    KC_DEVICE DenseSchedule(int batch, int m, int n, bool across_m, int splits)
        : raster(m, n, across_m), cursor(splits), batch(batch), m(m) {}

    KC_DEVICE bool is_over() const { return cursor.index() >= batch * raster.count(); }

    template <bool EARLY = false>
    KC_DEVICE bool next(Tile& tile) {
        if (is_over()) return false;
        const int layer = batch > 1 ? cursor.index() / raster.count() : 0;
        tile = cursor.take(raster, layer * raster.count());
        tile.m_end = m, tile.layer = tile.group = layer;
        return true;
    }
};

}  // namespace kc::gemm
