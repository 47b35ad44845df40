// The mask of one query row, 32 tokens at a time. It agrees with `sees` in queries.cuh.
#pragma once
#include "../schedule.cuh"

struct RowMask {
    int begin, end, first_draft, words = 0;
    const u32* tree = nullptr;

    KC_DEVICE RowMask(const Arguments& args, const WorkIterator& work, int row_in_block) : end(work.visible.end) {
        const QueryRange queries = QueryRange::of(args, work.request);
        const Row row(args, queries, 0, row_in_block);
        first_draft = end - queries.count;
        if constexpr (DRAFT == Draft::causal) end = min(first_draft + row.token + 1, end);
        begin = windowed ? end - args.window : 0;
        if (DRAFT == Draft::tree && row.exists) {
            words = ceil_div(args.q_tokens, 32);
            tree = args.tree_mask + row.position * words;
        }
    }

    // Returns a word whose bit i is set if the row sees the token `first + i`.
    KC_DEVICE u32 from(int first) const {
        const u32 in_range = low_bits(end - first) & ~(windowed ? low_bits(max(begin, 0) - first) : 0);
        if constexpr (DRAFT != Draft::tree) return in_range;
        const auto word = [&](int i) { return u32(i) < words ? tree[i] : ~0u; };
        const int column = first - first_draft;
        return in_range & __funnelshift_r(word(column >> 5), word((column >> 5) + 1), column);
    }

private:
    static KC_DEVICE u32 low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }
};
