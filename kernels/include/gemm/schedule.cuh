// Which tiles a block computes. Blocks are persistent: each cluster takes every (grid / cluster)th tile.
//
// A schedule's next() gives the block's tiles in turn. Every role of a block runs its own copy, and the blocks of a
// cluster get the same number of tiles, even if some lie outside the matrix. An EARLY tile is a guess, made while the
// previous kernel runs.
#pragma once
#include "../stream_k.cuh"
#include "layout.cuh"

namespace kc::gemm {

struct Tile {
    int m, n;              // its first row of A, and of B
    bool is_slice;         // it has only SLICE rows of B, and so have all that follow
    int m_end;             // where the rows that matter end
    int batch_index, group;      // which matrix of A and D, and of B
    bool shares_b = true;  // the cluster's other tile along M has the same group
};

using ClusterRaster = Raster<TILE_M * CLUSTER_M, TILE_N * CLUSTER_N>;

// Walks through the tiles of one block.
struct TileIterator {
    u32 position = blockIdx.x / BLOCKS, step = gridDim.x / BLOCKS;
    u32 whole = ~0u;  // how many tiles are not sliced

    static KC_DEVICE int rank_m() { return blockIdx.x % CLUSTER_M; }
    static KC_DEVICE int rank_n() { return blockIdx.x / CLUSTER_M % CLUSTER_N; }

    // A slice takes more than its share of a tile's time, so slicing pays only if it halves a block's work.
    KC_DEVICE void slice_last_wave(u32 tiles) {
        if (tiles % step * SLICES <= SLICES / 2 * step) whole = tiles - tiles % step;
    }

    KC_DEVICE bool is_slice() const { return SLICED && position >= whole; }
    KC_DEVICE u32 index() const { return is_slice() ? whole + (position - whole) / SLICES : position; }

    // Returns the block's part of the raster's tile `index() - skipped`, with only its position filled in, and moves on.
    KC_DEVICE Tile take(const ClusterRaster& raster, u32 skipped = 0, bool is_one_row = false) {
        const TileIndex at = is_one_row ? TileIndex{0, int(index() - skipped)} : raster[index() - skipped];
        const int within = is_slice() ? (position - whole) % SLICES * SLICE : 0;
        const Tile tile{(at.m * CLUSTER_M + rank_m()) * TILE_M, (at.n * CLUSTER_N + rank_n()) * TILE_N + within, is_slice()};
        position += step;
        return tile;
    }
};

// The schedule of a plain GEMM: every tile of each matrix of a batch. A cluster that splits K has one tile, and no multicast.
// One row of tiles needs no integer division, which would delay a short kernel's first load.
struct DenseSchedule {
    static constexpr bool READS_MEMORY = false;  // so it cannot start until the previous kernel is done
    static constexpr bool TILES_OVERLAP = false;  // rows past m_end belong to another tile
    ClusterRaster raster;
    TileIterator iterator;
    int batch, m;

    KC_DEVICE DenseSchedule(int batch, int m, int n, bool across_m)
        : raster(m, n, across_m), iterator{cluster_index(), cluster_count()}, batch(batch), m(m) {}

    KC_DEVICE bool is_over() const { return iterator.index() >= batch * raster.count(); }
    KC_DEVICE bool is_one_row() const { return raster.tiles_m == 1; }

    template <bool EARLY = false>
    KC_DEVICE bool next(Tile& tile) {
        if (is_over()) return false;
        const int batch_index = batch > 1 ? iterator.index() / raster.count() : 0;
        tile = iterator.take(raster, batch_index * raster.count(), is_one_row());
        tile.m_end = m, tile.batch_index = tile.group = batch_index;
        return true;
    }
};

// A DenseSchedule whose last wave is cut along K.
struct StreamSchedule : DenseSchedule {
    StreamK plan;
    PieceIterator pieces;
    Piece piece;  // of the latest tile; a whole one has all the steps

    KC_DEVICE StreamSchedule(const DenseSchedule& tiles, const StreamK& plan) : DenseSchedule(tiles), plan(plan), piece{0, plan.all_steps()} {}

    static KC_DEVICE u32 worker() { return blockIdx.x / BLOCKS; }

    KC_DEVICE bool has_whole_tile() const { return iterator.position < plan.whole_tiles; }
    KC_DEVICE bool is_over() const { return !has_whole_tile() && pieces.is_over(plan, worker()); }

    KC_DEVICE bool next_whole(Tile& tile) { return has_whole_tile() && DenseSchedule::next(tile); }

    template <bool EARLY = false>
    KC_DEVICE bool next(Tile& tile) {
        if (is_over()) return false;
        if (!has_whole_tile()) piece = pieces.take(plan, worker()), iterator.position = plan.whole_tiles + piece.tile;
        return DenseSchedule::next(tile);
    }
};

}  // namespace kc::gemm
