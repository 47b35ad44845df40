// A warp's query rows, as the B operands of its mmas, and the logits that their products with keys stand for.
#pragma once
#include "f32x2.cuh"
#include "rope.cuh"
#include "schedule.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

// 8-bit caches are widened to f16, so their queries must be f16 too.
using Operand = conditional_t<NARROW, f16, Element>;

KC_DEVICE const Element* query_of(const Arguments& args, const Row& row) {
    return args.q + row.position * args.q_stride + row.head * HEAD;
}

KC_DEVICE float logit_scale(const Arguments& args, int kv_head) {
    return args.query_scale(kv_head) * args.key_scale(kv_head) * (1 / sqrtf(HEAD)) * (capped ? 1 / args.soft_cap : LOG2_E);
}

// Returns the logits of two products, in units of log 2.
KC_DEVICE float2 logits_of(const Arguments& args, float2 products, float2 scales) {
    const float2 x = F32x2<>::mul(products, scales);
    if constexpr (!capped) return x;
    return F32x2<>::mul({tanhf(x.x), tanhf(x.y)}, {args.soft_cap * LOG2_E, args.soft_cap * LOG2_E});
}

// Converts bf16 to f16, with the row scaled by a power of two to the top of f16's range. That is exact for all elements
// within 2^-31 of the row's largest. Returns the factor that undoes it.
KC_DEVICE float convert_to_f16(u32 (&pairs)[HEAD / 16][2]) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < HEAD / 8; ++i) largest = __vmaxu2(largest, pairs[i / 2][i % 2] & 0x7F807F80);
    u32 exponent = max(max(largest >> 16, largest & 0xFFFF) >> 7, 64u);
    exponent = max(exponent, __shfl_xor_sync(~0u, exponent, 1));
    exponent = max(exponent, __shfl_xor_sync(~0u, exponent, 2));
    const float factor = __uint_as_float((254 + 14 - exponent) << 23);
    const float inverse = __uint_as_float((exponent - 14) << 23);
#pragma unroll
    for (int i = 0; i < HEAD / 8; ++i) {
        const float2 scaled = F32x2<>::mul(unpack(pairs[i / 2][i % 2]), {factor, factor});
        pairs[i / 2][i % 2] = pack<f16>(scaled.x, scaled.y);
    }
    return inverse;
}

// Lane l holds row l / 4 of each octet. In products, it has the rows 2 * (l % 4) and the next.
struct Queries {
    u32 fragments[OCTETS][HEAD / 16][2];
    float2 scales[OCTETS];
    float value_scale;  // the device's. It is read with the queries, so that the merge need not wait for it.

    template <bool EARLY = false>
    static KC_DEVICE void prefetch(const Arguments& args, int request, int kv_head) {
        const Row row(args, QueryRange::of<EARLY>(args, request), kv_head, lane_id() % ROWS);
#pragma unroll 1
        for (int d = lane_id() / ROWS * 16; d < HEAD && row.exists; d += WARP / ROWS * 16) {
            if constexpr (EARLY)
                asm volatile("prefetch.global.L2 [%0];" ::"l"(query_of(args, row) + d));
            else
                asm volatile("prefetch.global.L1 [%0];" ::"l"(query_of(args, row) + d));
        }
    }

    KC_DEVICE Queries(const Arguments& args, const WorkIterator& work, int kv_head) {
        const int quad = lane_id() % 4, position = max(work.visible.end - 1, 0);
        const QueryRange range = QueryRange::of(args, work.request);
        const float scale = logit_scale(args, kv_head);
        value_scale = with_v_scales ? args.v_scales[kv_head] : 1;
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
            const Row row(args, range, kv_head, 8 * octet + lane_id() / 4);
            const Element* q = query_of(args, row);
#pragma unroll
            for (int i = 0; i < HEAD / 8; ++i) {
                // A lane gets four adjacent elements of an 8-bit key. Any order will do if the query has the same.
                const int d = i / 2 * 16 + (NARROW ? 4 * quad + i % 2 * 2 : 2 * quad + i % 2 * 8);
                u32 pair = 0;
                if constexpr (ROPE == Rope::none) {
                    if (row.exists) pair = load_pair(q, d);
                } else if (row.exists) {
                    const float2 rotated = rotated_pair(args, q, d, position);
                    pair = pack<Element>(rotated.x, rotated.y);
                }
                fragments[octet][i / 2][i % 2] = pair;
            }
            scales[octet] = {scale, scale};
            if constexpr (!is_same<Operand, Element>) {
                const float undo = convert_to_f16(fragments[octet]);
                const float2 of_rows{__shfl_sync(~0u, undo, lane_id() % 4 * 8), __shfl_sync(~0u, undo, lane_id() % 4 * 8 + 4)};
                scales[octet] = F32x2<>::mul(scales[octet], of_rows);
            }
        }
    }
};

// Returns whether every row is sure to see every token of the tile. If so, the tile needs no mask.
KC_DEVICE bool sees_all(const Arguments& args, const KvRange& visible, int first_token) {
    const int last_token = first_token + TILE - 1;
    if (windowed && first_token < visible.end - args.window) return false;
    return last_token < visible.end - (DRAFT == Draft::none ? 0 : args.q_tokens);
}

KC_DEVICE bool sees(const Arguments& args, const WorkIterator& work, int row_in_block, int token) {
    if (!work.visible.has(token)) return false;
    if constexpr (DRAFT == Draft::none) return true;
    const QueryRange range = QueryRange::of(args, work.request);
    const Row row(args, range, 0, row_in_block);
    const int column = token - (work.visible.end - range.count);  // among the draft tokens
    if constexpr (DRAFT == Draft::causal) return column <= row.token && (!windowed || row.token - column < args.window);
    if (column < 0 || !row.exists) return true;
    const u32* mask = args.tree_mask + row.position * ceil_div(args.q_tokens, 32);
    return mask[column / 32] >> column % 32 & 1;
}
