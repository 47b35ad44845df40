// Decode attention for sm80 and later. The lanes copy their warp's tiles, so every token may come from a page of its own.
#include "decode.cuh"
#include "sm80/cp_async.cuh"

struct CopyLoader {
    // A lane copies 16 bytes of a token. Some of a token's LANES are idle, unless its size is a power of two.
    static constexpr int LANES = TOKEN_BYTES > 256 ? 32 : TOKEN_BYTES > 128 ? 16 : TOKEN_BYTES > 64 ? 8 : 4;
    static constexpr int TOKENS_AT_ONCE = WARP / LANES;
    const Arguments& args;
    int warp;

    // Starts the copies of one tile. Tokens that are not visible, or whose page is outside the cache, arrive as zeros.
    KC_DEVICE void load(int stage, const TileAddress& tile) const {
        if (tile.is_empty()) return skip();
        const i64 in_page = tile.slot * args.token_stride + kv_head_of(warp) * args.head_stride;
        const auto page_of = [&](int token) { return PAGE_PER_TOKEN ? __shfl_sync(~0u, tile.page, token) : tile.page; };
        const auto offset_of = [&](u32 page, int token) {
            return page * args.page_stride + in_page + (token_pages ? 0 : token * args.token_stride);
        };
        if (const int newest = tile.visible.end - 1 - tile.first_token; ROPE != Rope::none && newest < TILE)
            if (const u32 page = page_of(newest); page < u32(args.pages))
                append_token(args, tile.request, kv_head_of(warp), tile.visible.end - 1, offset_of(page, newest));

        const int byte = lane_id() % LANES * 16;
#pragma unroll 4
        for (int first = 0; first < TILE; first += TOKENS_AT_ONCE) {
            const int token = first + lane_id() / LANES;
            const u32 page = page_of(token);
            const i64 offset = offset_of(page, token) + byte / sizeof(Stored);
            const u32 destination = stage_address(warp, stage) + tile_offset(token, byte);
            const bool is_read = tile.visible.has(tile.first_token + token) && page < u32(args.pages);
            if (byte >= TOKEN_BYTES) continue;
            copy_async(destination, args.keys() + offset, is_read);
            copy_async(destination + TILE_BYTES, args.values() + offset, is_read);
        }
        commit_copies();
    }

    KC_DEVICE void skip() const { commit_copies(); }

    KC_DEVICE void wait(int, u32, int, const KvRange&) const {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
    }

    KC_DEVICE void fence() const {}
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
attention_cp_async(const __grid_constant__ Arguments args, Element* out, float* lse, float4* parts, u32* arrivals) {
    CopyLoader loader{args, warp_id()};
    decode(args, Merger{args, out, lse, parts, arrivals}, loader, loader.warp);
}
