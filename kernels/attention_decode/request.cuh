// Reads which queries and which cached tokens a request has. The host cannot check these values, so a request with one
// that is out of range has none. Clamping it instead would reach other requests' rows or pages.
#pragma once
#include "geometry.cuh"
#include "pdl.cuh"

// The query tokens of a request, along the first axis of q and of the outputs.
struct QueryRange {
    i64 first;
    int count;

    template <bool EARLY = false>
    static KC_DEVICE QueryRange of(const Arguments& args, int request) {
        if constexpr (ragged_q) {
            const u32 first = read_index<EARLY>(args.query_starts + request), end = read_index<EARLY>(args.query_starts + request + 1);
            const bool is_valid = first <= end && end <= u32(args.queries) && end - first <= u32(args.q_tokens);
            return {first, is_valid ? int(end - first) : 0};
        }
        return {DRAFT == Draft::none ? request : i64(request) * args.q_tokens, args.q_tokens};
    }
};

// One query row of a block.
struct Row {
    int token, head;  // of the request's queries
    i64 position;     // along the first axis of q and of the outputs
    bool exists;

    KC_DEVICE Row(const Arguments& args, const QueryRange& queries, int kv_head, int in_block) {
        const int index = blockIdx.z * ROWS + in_block;
        token = DRAFT == Draft::none ? 0 : index / args.group;
        head = kv_head * args.group + index - token * args.group;
        position = queries.first + token;
        exists = index < args.group * queries.count;
    }
};

// The tokens that any query of a request sees. There are none in a block that has none of the request's rows.
struct KvRange {
    int begin, end;
    int first_entry;  // of its pages in a CSR table

    template <bool EARLY = false>
    static KC_DEVICE KvRange of(const Arguments& args, int request) {
        KvRange range{};
        if constexpr (csr) {
            const u32 first = read_index<EARLY>(args.page_indptr + request), end = read_index<EARLY>(args.page_indptr + request + 1);
            const u32 in_last_page = read_index<EARLY>(args.last_page_lengths + request);
            const u64 length = u64(end - first - 1) * u32(args.page_size) + in_last_page;
            const bool is_valid = first < end && end <= u32(args.table_entries) && in_last_page - 1 < u32(args.page_size);
            range.end = is_valid && length <= u32(args.capacity) ? length : 0, range.first_entry = first;
        } else {
            const u32 length = read_index<EARLY>(args.lengths + request);
            range.end = length <= u32(args.capacity) ? length : 0;
        }
        const QueryRange queries = QueryRange::of<EARLY>(args, request);
        if (ragged_q && !Row(args, queries, 0, 0).exists) range.end = 0;
        if constexpr (windowed) range.begin = max(range.end - queries.count + 1 - args.window, 0);
        return range;
    }

    KC_DEVICE KvRange from_lane(int lane) const {
        return {windowed ? __shfl_sync(~0u, begin, lane) : 0, __shfl_sync(~0u, end, lane), csr ? __shfl_sync(~0u, first_entry, lane) : 0};
    }

    KC_DEVICE int first_tile() const { return begin & -TILE; }

    // An empty request has a step too, to write its zeros.
    KC_DEVICE u32 steps() const { return max(u32(end - first_tile() + STEP_TOKENS - 1) / STEP_TOKENS, 1u); }

    KC_DEVICE bool has(int token) const { return (!windowed || token >= begin) && token < end; }
};
