// Where a warp's tiles lie in the caches.
#pragma once
#include "schedule.cuh"

// The request, tokens and page of one tile. Under beam search, lane l has the page of token l % TILE.
//
// Every page number outside the cache becomes `args.pages`. Its tokens load as zeros, which is what TMA gives outside a
// tensor, and nothing is appended to it.
struct Source {
    int request, first_token;
    Visible visible;
    u32 page;

    KC_DEVICE bool is_empty() const { return first_token >= visible.end; }
    KC_DEVICE int slot(const Arguments& args) const { return paged ? first_token & (args.page_size - 1) : first_token; }
};

// While the rings keep the memory system full, any other load takes several steps to return. So the lanes look up a
// step each, and while one half of them is being used, the other half looks up the 16 steps after those.
template <bool EARLY = false>
class Sources {
    static constexpr u32 HALF = WARP / 2;
    Cursor own;
    u32 page, coming_page, taken = 0;

    static KC_DEVICE u32 look_up(const Arguments& args, u32 request, int token) {
        if constexpr (!paged) return request;
        return read_index<EARLY>(args.page_table + request * args.table_stride + (token >> (31 - __clz(args.page_size))));
    }

    KC_DEVICE void move_on(const Arguments& args, int warp, u32 steps) {
        own.advance<EARLY>(args, steps);
        const int token = own.first_token(warp);
        if (!beam_search && token < own.visible.end) coming_page = look_up(args, own.request, token);
    }

public:
    KC_DEVICE Sources(const Arguments& args, const Cursor& first, int warp, u32 steps) : own(first), coming_page(0) {
        move_on(args, warp, min(u32(lane_id()), steps));
    }

    KC_DEVICE Source next(const Arguments& args, int warp) {
        if (taken % HALF == 0) {
            page = coming_page;
            if (taken > 0 && (lane_id() ^ taken) & HALF) move_on(args, warp, WARP);
        }
        const int lane = taken++ % WARP;
        const auto from_lane = [&](auto value) { return __shfl_sync(~0u, value, lane); };
        Source source{from_lane(own.request), from_lane(own.first_token(warp)), own.visible, from_lane(page)};
        source.visible.end = from_lane(own.visible.end);
        if constexpr (windowed) source.visible.begin = from_lane(own.visible.begin);
        if (const int token = source.first_token + lane_id() % TILE; beam_search && source.visible.has(token)) {
            // The token that this call appends goes to the request's own cache, whatever `beam_sources` says.
            const u32 own_beam = source.request % args.beams;
            const bool is_appended = ROPE != Rope::none && token == source.visible.end - 1;
            const u32 beam = is_appended ? own_beam : read_index<EARLY>(args.beam_sources + i64(source.request) * args.capacity + token);
            source.page = beam < u32(args.beams) ? look_up(args, source.request - own_beam + beam, token) : args.pages;
        }
        source.page = min(source.page, u32(args.pages));
        return source;
    }
};
