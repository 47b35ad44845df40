// The order in which blocks take the tiles of a matrix product.
#pragma once
#include "common.cuh"

namespace kc {

struct TileIndex {
    int m, n;
};

// Tiles that run at the same time should form a square, so that they share their operands in L2. The matrix is cut
// into strips STRIP elements wide across one axis. Tiles are numbered across a strip and then along it, and every other
// strip runs backwards, to begin with what L2 still holds.
template <int TILE_ROWS, int TILE_COLUMNS, int STRIP = 2048>
struct Raster {
    u32 tiles_m, tiles_n;
    bool across_m;

    KC_DEVICE Raster(int m, int n, bool across_m)
        : tiles_m(ceil_div(u32(m), TILE_ROWS)), tiles_n(ceil_div(u32(n), TILE_COLUMNS)), across_m(across_m) {}

    KC_DEVICE u32 count() const { return tiles_m * tiles_n; }

    KC_DEVICE TileIndex operator[](u32 index) const {
        const u32 across = across_m ? tiles_m : tiles_n, along = across_m ? tiles_n : tiles_m;
        const u32 full_width = min(across, across_m ? STRIP / TILE_ROWS : STRIP / TILE_COLUMNS);
        const u32 strip = index / (full_width * along), within = index % (full_width * along);
        const u32 width = min(full_width, across - strip * full_width);
        const int i = strip * full_width + within % width;
        const int j = strip % 2 ? along - 1 - within / width : within / width;
        return across_m ? TileIndex{i, j} : TileIndex{j, i};
    }
};

struct Span {
    int begin, end;
};

// Returns one of `parts` nearly equal ranges of `count` steps.
KC_DEVICE Span split_range(int count, int part, int parts) {
    const int each = count / parts, extra = count % parts;
    const int begin = part * each + min(part, extra);
    return {begin, begin + each + (part < extra)};
}

}  // namespace kc
