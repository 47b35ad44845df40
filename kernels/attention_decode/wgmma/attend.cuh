// One warpgroup's attention over the steps of a request, with an online softmax.
//
// Query rows fill the 64 rows of a wgmma, from registers: logits = Q * K^T, and output += weights * V. A lane has two rows,
// 8 apart. Of a float2, x is for the first and y for the second.
#pragma once
#include "ring.cuh"
#include "row_mask.cuh"

KC_DEVICE int own_row(int half) { return (threadIdx.x - WARPGROUP) / WARP * 16 + lane_id() / 4 + 8 * half; }

KC_DEVICE float& of_half(float2& pair, int half) { return half ? pair.y : pair.x; }

// V has the elements of the head, not the tokens that are summed over, along its rows. wgmma transposes it.
struct TransposedB : WgmmaOp<Operand> {
    static constexpr char register_tail[] = ", 1";
};

// The A operands of the warpgroup's rows.
struct RowQueries {
    u32 fragments[HEAD / 16][4];
    float2 scales;
    float value_scale;  // the device's

    static KC_DEVICE void prefetch(const Arguments& args, int request) {
        const QueryRange range = QueryRange::of(args, request);
#pragma unroll
        for (int half = 0; half < 2; ++half)
            if (const Row row(args, range, kv_head_of(0), own_row(half)); row.exists && lane_id() % 4 * 64 < HEAD)
                asm volatile("prefetch.global.L2 [%0];" ::"l"(query_of(args, row) + lane_id() % 4 * 64));
    }

    KC_DEVICE RowQueries(const Arguments& args, int request) {
        const QueryRange range = QueryRange::of(args, request);
        value_scale = with_v_scales ? args.v_scales[kv_head_of(0)] : 1;
        u32 pairs[2][HEAD / 16][2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Row row(args, range, kv_head_of(0), own_row(half));
#pragma unroll
            for (int i = 0; i < HEAD / 8; ++i)
                pairs[half][i / 2][i % 2] = row.exists ? load_pair(query_of(args, row), 8 * i + lane_id() % 4 * 2) : 0;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            of_half(scales, half) = logit_scale(args, kv_head_of(0));
            if constexpr (!is_same<Operand, Element>) of_half(scales, half) *= convert_to_f16(pairs[half]);
#pragma unroll
            for (int i = 0; i < HEAD / 8; ++i) fragments[i / 2][i % 2 * 2 + half] = pairs[half][i / 2][i % 2];
        }
    }
};

struct RowAttention {
    // A maximum is raised only when a logit exceeds it by this much, which is rare. Weights stay under 2^8.
    static constexpr float HEADROOM = 8;
    using Pairs = F32x2<>;

    float output[HEAD / 2] = {};
    float2 maxima = {LOWEST, LOWEST};
    float2 sums = {};  // over the lane's own tokens, until `total_sums`

    KC_DEVICE void add_step(const Arguments& args, const RowQueries& queries, const WorkIterator& work, const Ring& ring) {
        const int first_token = work.first_token(0);
        const bool whole = sees_all(args, work.visible, first_token) && sees_all(args, work.visible, first_token + STEP_TOKENS - TILE);
        if (!whole) clear_unseen_values(ring.values(), work.visible, first_token);

        float products[STEP_TOKENS / 2];
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < HEAD / 16; ++i)
            wgmma<Operand>(products, queries.fragments[i], Descriptor(ring.keys()).at(i / 4 * COLUMN_BYTES + i % 4 * WGMMA_K_BYTES), i > 0);
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(products);

        float2 logits[STEP_TOKENS / 4];  // of the tokens 8 * (i / 2) + 2 * (lane % 4) + i % 2
#pragma unroll
        for (int i = 0; i < STEP_TOKENS / 4; ++i)
            logits[i] = logits_of(args, {products[i / 2 * 4 + i % 2], products[i / 2 * 4 + i % 2 + 2]}, queries.scales);
        if (!whole) mask(logits, args, work, first_token + lane_id() % 4 * 2);
        raise_maxima(logits);
        u32 weights[STEP_TOKENS / 16][4];
#pragma unroll
        for (int i = 0; i < STEP_TOKENS / 8; ++i) {
            const float2 even = weigh(logits[2 * i]), odd = weigh(logits[2 * i + 1]);
            weights[i / 2][i % 2 * 2] = pack<Operand>(even.x, odd.x), weights[i / 2][i % 2 * 2 + 1] = pack<Operand>(even.y, odd.y);
        }

#pragma unroll
        for (u32 (&a)[4] : weights) asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]));  // keeps them before the fence
        fence_registers(output);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < STEP_TOKENS / 16; ++i)
            WgmmaShape<HEAD>::run<TransposedB>(output, weights[i], Descriptor(ring.values(), COLUMN_BYTES).at(16 * i * 128), true);
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(output);
    }

    KC_DEVICE void scale_output(float scale) {
#pragma unroll
        for (float& value : output) value *= scale;
    }

    KC_DEVICE void total_sums() {
#pragma unroll
        for (int lanes = 1; lanes < 4; lanes *= 2)
            sums = Pairs::add(sums, {__shfl_xor_sync(~0u, sums.x, lanes), __shfl_xor_sync(~0u, sums.y, lanes)});
    }

private:
    // Zeroes the values of a step's unused slots: a NaN among them would survive a weight of zero.
    // Each warpgroup writes all the zeros, and so waits for no other.
    static KC_DEVICE void clear_unseen_values(u32 values, const KvRange& visible, int first_token) {
#pragma unroll 1
        for (u32 byte = threadIdx.x % WARPGROUP * 16; byte < STEP_BYTES; byte += 16 * WARPGROUP)
            if (!visible.has(first_token + byte / 128 % STEP_TOKENS)) *in_shared<uint4>(values + byte) = {};
        fence_async_proxy();
        threadIdx.x < 2 * WARPGROUP ? named_barrier_sync(1, WARPGROUP) : named_barrier_sync(2, WARPGROUP);
    }

    static KC_DEVICE void mask(float2 (&logits)[STEP_TOKENS / 4], const Arguments& args, const WorkIterator& work, int first_token) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const RowMask row_mask(args, work, own_row(half));
#pragma unroll
            for (int word = 0; word < STEP_TOKENS / 32; ++word) {
                const u32 seen = row_mask.from(first_token + 32 * word);
#pragma unroll
                for (int i = 0; i < 8; ++i)
                    if (!(seen >> (i / 2 * 8 + i % 2) & 1)) of_half(logits[8 * word + i], half) = minus_infinity();
            }
        }
    }

    KC_DEVICE void raise_maxima(const float2 (&logits)[STEP_TOKENS / 4]) {
        float2 top = maxima;
#pragma unroll
        for (const float2& pair : logits) top = {fmaxf(top.x, pair.x), fmaxf(top.y, pair.y)};
        if (!__any_sync(~0u, fmaxf(top.x - maxima.x, top.y - maxima.y) > HEADROOM)) return;
#pragma unroll
        for (int lanes = 1; lanes < 4; lanes *= 2)
            top = {fmaxf(top.x, __shfl_xor_sync(~0u, top.x, lanes)), fmaxf(top.y, __shfl_xor_sync(~0u, top.y, lanes))};
        float2 decay{exp2_fast(maxima.x - top.x), exp2_fast(maxima.y - top.y)};
        maxima = top;
        sums = Pairs::mul(sums, decay);
#pragma unroll
        for (int i = 0; i < HEAD / 2; ++i) output[i] *= of_half(decay, i / 2 % 2);
    }

    KC_DEVICE float2 weigh(float2 logit) {
        const float2 below = Pairs::add(logit, {-maxima.x, -maxima.y}), weight{exp2_fast(below.x), exp2_fast(below.y)};
        sums = Pairs::add(sums, weight);
        return weight;
    }
};
