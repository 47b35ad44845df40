// Schedules for mixtures of experts, where device memory says which rows of A meet which matrix of B. Whatever it holds,
// no tile reaches outside the buffers.
#pragma once
#include "schedule.cuh"

namespace kc::gemm {

// Each row names its group, and groups start on multiples of 128 rows. Rows with no valid group are padding.
struct ContiguousSchedule {
    static constexpr bool READS_MEMORY = true, TILES_OVERLAP = false;
    ClusterRaster raster;
    Cursor cursor;
    const int* row_groups;
    int rows, groups;

    KC_DEVICE ContiguousSchedule(const int* row_groups, int rows, int groups, int n, bool across_m)
        : raster(rows, n, across_m), row_groups(row_groups), rows(rows), groups(groups) {}

    KC_DEVICE bool next(Tile& tile) {
        while (cursor.index < raster.count()) {
            const TileIndex first = cursor.take(raster);
            const int own = group_at(first.m), other = CLUSTER_M == 1 ? own : group_at(first.m ^ TILE_M);
            if (own < 0 && other < 0) continue;
            // A tile of padding keeps its partner company.
            tile = {first.m, first.n, rows, 0, own < 0 ? other : own, own == other || own < 0 || other < 0};
            return true;
        }
        return false;
    }

    KC_DEVICE int group_at(int row) const {
        const int group = row < rows ? row_groups[row] : -1;
        return group < groups ? group : -1;
    }
};

// Group g has rows [0, sizes[g]) of its own matrix of A or, if PACKED, rows [sizes[g], sizes[g + 1]) of the only one.
// Tiles are numbered group after group.
template <bool PACKED>
struct RaggedSchedule {
    static constexpr bool READS_MEMORY = true, TILES_OVERLAP = PACKED;
    Cursor cursor;
    const int* sizes;
    int rows, groups, n;
    bool across_m;
    int group = 0;
    u32 skipped = 0;  // tiles of the groups before

    KC_DEVICE RaggedSchedule(const int* sizes, int rows, int groups, int n, bool across_m)
        : sizes(sizes), rows(rows), groups(groups), n(n), across_m(across_m) {}

    KC_DEVICE bool next(Tile& tile) {
        for (; group < groups; ++group) {
            const int begin = PACKED ? min(max(sizes[group], 0), rows) : 0;
            const int end = min(max(sizes[group + PACKED], begin), rows);
            const ClusterRaster raster(end - begin, n, across_m);
            if (cursor.index - skipped < raster.count()) {
                const TileIndex first = cursor.take(raster, skipped);
                tile = {begin + first.m, first.n, end, PACKED ? 0 : group, group};
                return true;
            }
            skipped += raster.count();
        }
        return false;
    }
};

}  // namespace kc::gemm
