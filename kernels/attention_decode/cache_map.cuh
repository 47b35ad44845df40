// Loads and prefetches of cache tiles by TMA. A tensor map sees a cache as [page, KV head, column of SWIZZLE bytes,
// token, element]. If a head is not whole columns, the map has it as a single one, past whose end a box reads nothing.
#pragma once
#include "pages.cuh"
#include "sm90/tma.cuh"

KC_DEVICE TensorMap::Corner box_corner(const TileAddress& tile, int warp, int column) {
    constexpr bool IS_PADDED = PADDED_HEAD != HEAD;
    return {int(tile.page), kv_head_of(warp), IS_PADDED ? 0 : column, tile.slot, IS_PADDED ? column * COLUMN_ELEMENTS : 0};
}

KC_DEVICE void prefetch_box(const TensorMap& map, const TileAddress& tile, int warp, int column) { map.prefetch(box_corner(tile, warp, column)); }

// A tile is read once, or by blocks that run side by side.
KC_DEVICE void load_box(const TensorMap& map, const TileAddress& tile, int warp, int column, u32 destination, Mbarrier done) {
    const CachePolicy policy(true);
    map.load(destination, box_corner(tile, warp, column), done, policy);
}
