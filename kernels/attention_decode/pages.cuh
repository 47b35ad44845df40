// Where a warp's tiles lie in the caches.
#pragma once
#include "schedule.cuh"

// A tile. Under beam search, lane l has the page of token l % TILE.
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
            const u32 beam = read_index<EARLY>(args.beam_sources + i64(source.request) * args.capacity + token);
            const u32 first_beam = source.request - source.request % args.beams;
            source.page = look_up(args, first_beam + min(beam, u32(args.beams - 1)), token);
        }
        source.page = min(source.page, u32(args.pages - 1));
        return source;
    }
};
