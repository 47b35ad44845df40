// Loads and prefetches of cache tiles by TMA. A tensor map sees a cache as [page, KV head, column of SWIZZLE bytes,
// token, element]. If a head is not whole columns, the map has it as a single one, past whose end a box reads nothing.
#pragma once
#include "pages.cuh"
#include "sm90/tma.cuh"

KC_DEVICE int map_element(int column) { return PADDED_HEAD == HEAD ? 0 : column * COLUMN_ELEMENTS; }
KC_DEVICE int map_column(int column) { return PADDED_HEAD == HEAD ? column : 0; }

KC_DEVICE void prefetch_box(const TensorMap& map, const TileAddress& tile, int warp, int column) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
                 ::"l"(&map), "r"(map_element(column)), "r"(tile.slot), "r"(map_column(column)), "r"(kv_head_of(warp)),
                   "r"(tile.page) : "memory");
}

KC_DEVICE void load_box(const TensorMap& map, const TileAddress& tile, int warp, int column, u32 destination, Mbarrier done) {
    u64 policy;  // a tile is read once, or by blocks that run side by side
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
                 ::"r"(destination), "l"(&map), "r"(map_element(column)), "r"(tile.slot), "r"(map_column(column)),
                   "r"(kv_head_of(warp)), "r"(tile.page), "r"(done.address), "l"(policy) : "memory");
}
