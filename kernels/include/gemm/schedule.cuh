// Which tiles a block computes. Blocks are persistent: each cluster takes every (grid / cluster)th tile.
//
// A schedule's next() gives the block's tiles in turn. Every role of a block runs its own copy, and the blocks of a
// cluster get the same number of tiles, even if some lie outside the matrix.
#pragma once
#include "../scheduler.cuh"
#include "layout.cuh"

namespace kc::gemm {

struct Tile {
    int m, n;              // its first row of A, and of B
    int m_end;             // where the rows that matter end
    int layer, group;      // which matrix of A and D, and of B
    bool shares_b = true;  // the cluster's other tile along M has the same group
};

using ClusterRaster = Raster<TILE_M * CLUSTER_M, TILE_N * CLUSTER_N>;

// The block's place in the grid. A cluster that splits K has one tile, and no multicast.
struct Cursor {
    u32 index, step;

    KC_DEVICE explicit Cursor(int splits = 1) : index(blockIdx.x / (BLOCKS * splits)), step(gridDim.x / (BLOCKS * splits)) {}

    static KC_DEVICE int rank_m() { return blockIdx.x % CLUSTER_M; }
    static KC_DEVICE int rank_n() { return blockIdx.x / CLUSTER_M % CLUSTER_N; }

    // The block's first row and column in the raster's tile `index - skipped`. Moves on to the next.
    KC_DEVICE TileIndex take(const ClusterRaster& raster, u32 skipped = 0) {
        const TileIndex tile = raster[index - skipped];
        index += step;
        return {(tile.m * CLUSTER_M + rank_m()) * TILE_M, (tile.n * CLUSTER_N + rank_n()) * TILE_N};
    }
};

struct DenseSchedule {
    static constexpr bool READS_MEMORY = false;  // so it cannot start until the previous kernel is done
    static constexpr bool TILES_OVERLAP = false;  // rows past m_end belong to another tile
    ClusterRaster raster;
    Cursor cursor;
    int m;

    KC_DEVICE DenseSchedule(int m, int n, bool across_m, int splits) : raster(m, n, across_m), cursor(splits), m(m) {}

    KC_DEVICE bool next(Tile& tile) {
        if (cursor.index >= raster.count()) return false;
        const TileIndex first = cursor.take(raster);
        tile = {first.m, first.n, m, 0, 0};
        return true;
    }
};

}  // namespace kc::gemm
