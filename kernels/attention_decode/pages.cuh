// Where a warp's tiles lie in the caches.
#pragma once
#include "schedule.cuh"

// The request, tokens and page of one tile. Under beam search, lane l has the page of token l % TILE.
//
// Every page number outside the cache becomes `args.pages`. Its tokens load as zeros, which is what TMA gives outside a
// tensor, and nothing is appended to it.
struct TileAddress {
    int request, first_token;
    KvRange visible;
    u32 page;

    KC_DEVICE bool is_empty() const { return first_token >= visible.end; }
    KC_DEVICE int slot(const Arguments& args) const { return paged ? first_token & (args.page_size - 1) : first_token; }
};

// While the rings keep the memory system full, any other load takes several steps to return. So the lanes look up a
// step each, and while one half of them is being used, the other half looks up the 16 steps after those.
template <bool EARLY = false>
class PageIterator {
    static constexpr u32 HALF = WARP / 2;
    WorkIterator own;
    u32 page, next_page, taken = 0;

    static KC_DEVICE u32 look_up(const Arguments& args, u32 request, int token) {
        if constexpr (!paged) return request;
        return read_index<EARLY>(args.page_table + request * args.table_stride + (token >> (31 - __clz(args.page_size))));
    }

    KC_DEVICE void advance(const Arguments& args, int warp, u32 steps) {
        own.advance<EARLY>(args, steps);
        const int token = own.first_token(warp);
        if (!beam_search && token < own.visible.end) next_page = look_up(args, own.request, token);
    }

public:
    KC_DEVICE PageIterator(const Arguments& args, const WorkIterator& first, int warp, u32 steps) : own(first), next_page(0) {
        advance(args, warp, min(u32(lane_id()), steps));
    }

    KC_DEVICE TileAddress next(const Arguments& args, int warp) {
        if (taken % HALF == 0) {
            page = next_page;
            if (taken > 0 && (lane_id() ^ taken) & HALF) advance(args, warp, WARP);
        }
        const int lane = taken++ % WARP;
        const auto from_lane = [&](auto value) { return __shfl_sync(~0u, value, lane); };
        TileAddress tile{from_lane(own.request), from_lane(own.first_token(warp)), own.visible, from_lane(page)};
        tile.visible.end = from_lane(own.visible.end);
        if constexpr (windowed) tile.visible.begin = from_lane(own.visible.begin);
        if (const int token = tile.first_token + lane_id() % TILE; beam_search && tile.visible.has(token)) {
            // The token that this call appends goes to the request's own cache, whatever `beam_sources` says.
            const u32 own_beam = tile.request % args.beams;
            const bool is_appended = ROPE != Rope::none && token == tile.visible.end - 1;
            const u32 beam = is_appended ? own_beam : read_index<EARLY>(args.beam_sources + i64(tile.request) * args.capacity + token);
            tile.page = beam < u32(args.beams) ? look_up(args, tile.request - own_beam + beam, token) : args.pages;
        }
        tile.page = min(tile.page, u32(args.pages));
        return tile;
    }
};
