// Where a warp's tiles lie in the caches.
#pragma once
#include "schedule.cuh"
#include "sm80/cp_async.cuh"

constexpr bool PAGE_PER_TOKEN = token_pages || beam_search;  // the tokens of a tile may be in different pages

// The request, tokens and page of one tile. With PAGE_PER_TOKEN, lane l has the page of token l % TILE.
//
// Every page number outside the cache becomes `args.pages`. Its tokens load as zeros, which is what TMA gives outside a
// tensor, and nothing is appended to it.
struct TileAddress {
    static constexpr int NO_SLOT = -1;
    int request, first_token;
    KvRange visible;
    u32 page;
    int slot;  // of the first token in its page

    KC_DEVICE bool is_empty() const { return slot == NO_SLOT; }
};

// Returns token / page_size, for a token below 2^30.
KC_DEVICE u32 page_number(const Arguments& args, int token) {
    return !paged ? 0 : token_pages ? token : __umul64hi(4 * u32(token), args.page_reciprocal);
}

// Prefetches the start of each request's row of the page table into L2, so that it arrives together with the lengths. One
// warp of each block calls this, and each of its lanes takes 16 entries.
KC_DEVICE void prefetch_page_table(const Arguments& args) {
    const u32 index = (blockIdx.y * gridDim.x + blockIdx.x) * WARP + lane_id();
    if constexpr (csr) {
        if (index < ceil_div(u32(args.table_entries), 16)) prefetch_line(args.page_indices + 16 * index);
    } else if constexpr (paged) {
        const u32 request = index % args.batch, number = index / args.batch * 16;
        if (number < page_number(args, args.capacity)) prefetch_line(args.page_table + request * args.table_stride + number);
    }
}

// While the rings keep the memory system full, any other load takes several steps to return. So the lanes look up a
// step each, and while one half of them is being used, the other half looks up the 16 steps after those.
//
// A step of one-token pages needs all the lanes to look it up. They copy its pages to shared memory along with the tile
// STAGES steps before it, which has always arrived by the time that they are needed.
template <bool EARLY = false>
class PageIterator {
    static constexpr u32 HALF = WARP / 2;
    static constexpr bool COPIES_PAGES = token_pages && !beam_search;
    WorkIterator own;
    int slot;
    u32 page = 0, next_page = 0, taken = 0;

    static KC_DEVICE const int* table_row(const Arguments& args, u32 request, const KvRange& visible) {
        return csr ? args.page_indices + visible.first_entry : args.page_table + request * args.table_stride;
    }

    static KC_DEVICE u32 look_up(const Arguments& args, u32 request, const KvRange& visible, u32 number) {
        return paged ? read_index<EARLY>(table_row(args, request, visible) + number) : request;
    }

    // Returns the page of a token under beam search. The token that this call appends goes to the request's own cache,
    // whatever `beam_sources` says.
    static KC_DEVICE u32 look_up_in_beam(const Arguments& args, const TileAddress& tile, int token) {
        const u32 own_beam = tile.request % args.beams;
        const bool is_appended = ROPE != Rope::none && token == tile.visible.end - 1;
        const u32 beam = is_appended ? own_beam : read_index<EARLY>(args.beam_sources + i64(tile.request) * args.capacity + token);
        if (beam >= u32(args.beams)) return args.pages;
        return look_up(args, tile.request - own_beam + beam, tile.visible, page_number(args, token));
    }

    KC_DEVICE void advance(const Arguments& args, int warp, u32 steps) {
        own.advance<EARLY>(args, steps);
        const int token = own.first_token(warp);
        const u32 number = page_number(args, token);
        slot = TileAddress::NO_SLOT;
        if (token >= own.visible.end) return;
        if constexpr (!PAGE_PER_TOKEN) next_page = look_up(args, own.request, own.visible, number);
        slot = token_pages ? 0 : token - number * args.page_size;
    }

    KC_DEVICE TileAddress tile_of(int warp, u32 step) const {
        const int lane = step % WARP;
        const auto from_lane = [&](auto value) { return __shfl_sync(~0u, value, lane); };
        return {from_lane(own.request), from_lane(own.first_token(warp)), own.visible.from_lane(lane), from_lane(page), from_lane(slot)};
    }

    // Returns where the lane keeps its token's page for a step.
    static KC_DEVICE u32 page_address(u32 step) { return shared_base() + PAGES_OFFSET + 4 * (step % STAGES * THREADS + threadIdx.x); }

    KC_DEVICE void copy_pages(const Arguments& args, int warp, u32 step) const {
        const TileAddress tile = tile_of(warp, step);
        const int token = tile.first_token + lane_id() % TILE;
        copy_word_async(page_address(step), table_row(args, tile.request, tile.visible) + token, tile.visible.has(token));
    }

public:
    KC_DEVICE PageIterator(const Arguments& args, const WorkIterator& first, int warp, u32 steps) : own(first) {
        advance(args, warp, min(u32(lane_id()), steps));
        if constexpr (COPIES_PAGES) {
#pragma unroll
            for (int step = 0; step < STAGES; ++step) copy_pages(args, warp, step);
            commit_copies();
            wait_for_copies<0>();
        }
    }

    // With one-token pages, the caller must then commit a group of copies.
    KC_DEVICE TileAddress next(const Arguments& args, int warp) {
        if (taken % HALF == 0) {
            page = next_page;
            if (taken > 0 && (lane_id() ^ taken) & HALF) advance(args, warp, WARP);
        }
        TileAddress tile = tile_of(warp, taken);
        if constexpr (COPIES_PAGES) {
            tile.page = *in_shared<u32>(page_address(taken));
            copy_pages(args, warp, taken + STAGES);
        }
        if (const int token = tile.first_token + lane_id() % TILE; beam_search && tile.visible.has(token))
            tile.page = look_up_in_beam(args, tile, token);
        tile.page = min(tile.page, u32(args.pages));
        ++taken;
        return tile;
    }
};
