// Schedules for mixtures of experts, where device memory says which rows of A meet which matrix of B. Whatever it holds,
// no tile reaches outside the buffers.
#pragma once
#include "../pdl.cuh"
#include "schedule.cuh"

namespace kc::gemm {

// Each row names its group, and a tile goes by its first row's. Rows with no valid group are padding.
struct ContiguousSchedule {
    static constexpr bool READS_MEMORY = true, TILES_OVERLAP = false;
    ClusterRaster raster;
    TileIterator iterator;
    const int* row_groups;
    int rows, groups;

    KC_DEVICE ContiguousSchedule(const int* row_groups, int rows, int groups, int n, bool across_m)
        : raster(rows, n, across_m), row_groups(row_groups), rows(rows), groups(groups) {}

    KC_DEVICE void plan_slices() { iterator.slice_last_wave(raster.count()); }

    template <bool EARLY = false>
    KC_DEVICE bool next(Tile& tile) {
        while (iterator.index() < raster.count()) {
            tile = iterator.take(raster);
            const int own = group_at<EARLY>(tile.m), other = CLUSTER_M == 1 ? own : group_at<EARLY>(tile.m ^ TILE_M);
            if (own < 0 && other < 0) continue;
            // A tile of padding runs all the same, with its partner's group, because the two share their loads of B.
            tile.m_end = rows, tile.group = own < 0 ? other : own, tile.shares_b = own == other || own < 0 || other < 0;
            return true;
        }
        return false;
    }

    template <bool EARLY>
    KC_DEVICE int group_at(int row) const {
        const int group = row < rows ? read_index<EARLY>(row_groups + row) : -1;
        return group < groups ? group : -1;
    }
};

// Group g has rows [0, sizes[g]) of its own matrix of A or, if PACKED, rows [sizes[g], sizes[g + 1]) of the only one.
// Tiles are numbered group after group.
template <bool PACKED>
struct RaggedSchedule {
    static constexpr bool READS_MEMORY = true, TILES_OVERLAP = PACKED;
    TileIterator iterator;
    const int* sizes;
    int rows, groups, n;
    bool across_m;
    int group = 0;
    u32 skipped = 0;  // tiles of the groups before

    KC_DEVICE RaggedSchedule(const int* sizes, int rows, int groups, int n, bool across_m)
        : sizes(sizes), rows(rows), groups(groups), n(n), across_m(across_m) {}

    // Counts the tiles, to decide which are sliced. Whole warps must call it.
    KC_DEVICE void plan_slices() {
        u32 tiles = 0;
        for (int each = lane_id(); each < groups; each += WARP) tiles += raster_of(rows_of<false>(each)).count();
        iterator.slice_last_wave(__reduce_add_sync(~0u, tiles));
    }

    template <bool EARLY = false>
    KC_DEVICE bool next(Tile& tile) {
        for (; group < groups; ++group) {
            const Span span = rows_of<EARLY>(group);
            const ClusterRaster raster = raster_of(span);
            if (iterator.index() - skipped < raster.count()) {
                tile = iterator.take(raster, skipped);
                tile.m += span.begin, tile.m_end = span.end, tile.batch_index = PACKED ? 0 : group, tile.group = group;
                return true;
            }
            skipped += raster.count();
        }
        return false;
    }

    template <bool EARLY>
    KC_DEVICE Span rows_of(int which) const {
        const int begin = PACKED ? min(max(read_index<EARLY>(sizes + which), 0), rows) : 0;
        return {begin, min(max(read_index<EARLY>(sizes + which + PACKED), begin), rows)};
    }

    KC_DEVICE ClusterRaster raster_of(Span span) const { return {span.end - span.begin, n, across_m}; }
};

}  // namespace kc::gemm
