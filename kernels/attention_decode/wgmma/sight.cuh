// Which tokens a query row sees, as `sees` has it, but 32 at a time.
#pragma once
#include "../schedule.cuh"

struct Sight {
    int begin, end, first_draft, words = 0;
    const u32* tree = nullptr;

    KC_DEVICE Sight(const Arguments& args, const Cursor& cursor, const Row& row)
        : end(cursor.visible.end), first_draft(end - args.q_tokens) {
        if constexpr (DRAFT == Draft::causal) end = min(first_draft + row.token + 1, end);
        begin = windowed ? end - args.window : 0;
        if (DRAFT == Draft::tree && row.exists) {
            words = ceil_div(args.q_tokens, 32);
            tree = args.tree_mask + row.position(args, cursor.request) * words;
        }
    }

    // Bit i is for the token `first` + i.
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
