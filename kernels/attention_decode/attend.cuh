// One warp's attention over its tiles, with an online softmax.
//
// Everything is transposed, so that tokens fill the 16 rows of an mma and the few query rows its 8 columns:
// logits = K * Q^T, and output^T += V^T * weights.
#pragma once
#include "queries.cuh"
#include "sm80/mma.cuh"
#include "softmax.cuh"
#include "widen.cuh"

KC_DEVICE u32 transpose_matrix(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// A warp's running softmax and output. An octet is 8 query rows, and each float2 has the lane's two rows of an octet.
struct Attention {
    static constexpr int SLICES = TILE / 16;
    static constexpr int BLOCKS = (TOKEN_BYTES + 31) / 32;  // of an 8-bit head, the last may be half padding
    // A maximum is raised only when a logit exceeds it by this much, which is rare. Weights stay under 2^8.
    static constexpr float HEADROOM = 8;
    using Pairs = F32x2<>;

    float output[OCTETS][HEAD / 16][4] = {};
    float2 maxima[OCTETS];
    float2 sums[OCTETS] = {};  // over the lane's own tokens

    KC_DEVICE Attention() {
#pragma unroll
        for (float2& pair : maxima) pair = {LOWEST, LOWEST};
    }

    // Returns which element of the head output[octet][i][j] holds. Its row is 2 * (lane % 4) + j % 2.
    static KC_DEVICE int element_of(int i, int j) {
        return 16 * i + (NARROW ? lane_id() / 4 * 2 + j / 2 : lane_id() / 4 + j / 2 * 8);
    }

    // Attends to the tile in `stage`. The values of tokens that are not visible must be finite; their keys may be anything.
    KC_DEVICE void add_tile(const Arguments& args, const Queries& queries, const WorkIterator& work, int first_token, u32 stage) {
        float products[OCTETS][SLICES][4] = {};
        multiply_keys(products, queries, stage);
        const bool whole = sees_all(args, work.visible, first_token);
        u32 weights[OCTETS][2 * SLICES];
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet) {
            float2 logits[2 * SLICES];  // of the tokens lane / 4 + 8 * i
#pragma unroll
            for (int i = 0; i < 2 * SLICES; ++i) {
                const float* pair = &products[octet][i / 2][i % 2 * 2];
                logits[i] = logits_of(args, {pair[0], pair[1]}, queries.scales[octet]);
            }
            if (!whole) {
#pragma unroll
                for (int i = 0; i < 2 * SLICES; ++i) {
                    const int row = 8 * octet + lane_id() % 4 * 2, token = first_token + lane_id() / 4 + 8 * i;
                    if (!sees(args, work, row, token)) logits[i].x = minus_infinity();
                    if (!sees(args, work, row + 1, token)) logits[i].y = minus_infinity();
                }
            }
            raise_maxima(octet, logits);
#pragma unroll
            for (int i = 0; i < 2 * SLICES; ++i) {
                // A subtraction of the rounded logit, not an fma: the largest must give exactly 0, however large it is.
                const float2 below = Pairs::add(logits[i], {-maxima[octet].x, -maxima[octet].y});
                const float2 weight{exp2_fast(below.x), exp2_fast(below.y)};
                sums[octet] = Pairs::add(sums[octet], weight);
                weights[octet][i] = transpose_matrix(pack<Operand>(weight.x, weight.y));
            }
        }
        multiply_values(weights, stage + TILE_BYTES);
    }

    KC_DEVICE void scale_output(float scale) {
#pragma unroll
        for (int i = 0; i < OCTETS * HEAD / 4; ++i) output[i / (HEAD / 4)][i % (HEAD / 4) / 4][i % 4] *= scale;
    }

    KC_DEVICE float2 total(int octet) const {
        float2 sum = sums[octet];
#pragma unroll
        for (int lanes = 4; lanes < WARP; lanes *= 2)
            sum = Pairs::add(sum, {__shfl_xor_sync(~0u, sum.x, lanes), __shfl_xor_sync(~0u, sum.y, lanes)});
        return sum;
    }

private:
    KC_DEVICE void raise_maxima(int octet, const float2 (&logits)[2 * SLICES]) {
        float2 &old = maxima[octet], top = old;
#pragma unroll
        for (const float2& pair : logits) top = {fmaxf(top.x, pair.x), fmaxf(top.y, pair.y)};
        if (!__any_sync(~0u, fmaxf(top.x - old.x, top.y - old.y) > HEADROOM)) return;
#pragma unroll
        for (int lanes = 4; lanes < WARP; lanes *= 2)
            top = {fmaxf(top.x, __shfl_xor_sync(~0u, top.x, lanes)), fmaxf(top.y, __shfl_xor_sync(~0u, top.y, lanes))};
        const float2 decay{exp2_fast(old.x - top.x), exp2_fast(old.y - top.y)};
        old = top;
        sums[octet] = Pairs::mul(sums[octet], decay);
#pragma unroll
        for (int i = 0; i < HEAD / 8; ++i) {
            float* pair = &output[octet][i / 2][i % 2 * 2];
            const float2 decayed = Pairs::mul({pair[0], pair[1]}, decay);
            pair[0] = decayed.x, pair[1] = decayed.y;
        }
    }

    // Returns the lane's ldmatrix address for a block of 16 tokens by 32 bytes. The matrices go down the tokens, then across.
    static KC_DEVICE u32 block_address(u32 tile, int slice, int block) {
        return tile + 16 * slice * SWIZZLE + tile_offset(lane_id() % 16, 32 * block + lane_id() / 16 * 16);
    }

    static KC_DEVICE void multiply_keys(float (&products)[OCTETS][SLICES][4], const Queries& queries, u32 tile) {
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) {
#pragma unroll
            for (int slice = 0; slice < SLICES; ++slice) {
                const auto multiply = [&](const u32 (&keys)[4], int i) {
#pragma unroll
                    for (int octet = 0; octet < OCTETS; ++octet)
                        mma<Operand>(products[octet][slice], keys, queries.fragments[octet][i][0],
                                     queries.fragments[octet][i][1]);
                };
                u32 r[4];
                load_matrices(r, block_address(tile, slice, block));
                if constexpr (NARROW) {
#pragma unroll
                    for (int half = 0; half < 2 && 2 * block + half < HEAD / 16; ++half) {
                        const uint2 upper = widen<Stored>(r[2 * half]), lower = widen<Stored>(r[2 * half + 1]);
                        multiply({upper.x, lower.x, upper.y, lower.y}, 2 * block + half);
                    }
                } else {
                    multiply(r, block);
                }
            }
        }
    }

    KC_DEVICE void multiply_values(const u32 (&weights)[OCTETS][2 * SLICES], u32 tile) {
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) {
#pragma unroll
            for (int block = 0; block < BLOCKS; ++block) {
                const auto multiply = [&](const u32 (&values)[4], int i) {
#pragma unroll
                    for (int octet = 0; octet < OCTETS; ++octet)
                        mma<Operand>(output[octet][i], values, weights[octet][2 * slice], weights[octet][2 * slice + 1]);
                };
                u32 r[4];
                load_transposed_matrices(r, block_address(tile, slice, block));
                if constexpr (NARROW) {
                    // A register has two elements of two tokens. The even element goes to one row, and the odd to another.
#pragma unroll
                    for (int half = 0; half < 2 && 2 * block + half < HEAD / 16; ++half) {
                        const uint2 early = widen<Stored>(__byte_perm(r[2 * half], 0, 0x3120));
                        const uint2 late = widen<Stored>(__byte_perm(r[2 * half + 1], 0, 0x3120));
                        multiply({early.x, early.y, late.x, late.y}, 2 * block + half);
                    }
                } else {
                    multiply({r[0], r[2], r[1], r[3]}, block);
                }
            }
        }
    }
};
