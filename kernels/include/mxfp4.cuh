// Packed MXFP4 weights, and their decoding into tensor-core fragments. docs/quantized.md has the layout.
#pragma once
#include "quantized.cuh"

namespace kc {

// A lane's part of one strip, as PackedFragment is. A block is as large as one of 4-bit integers with two groups and no
// zero points, so such a Packing gives its place.
//
// A code's sign goes to the top of a 16-bit float, and its other bits straddle the low end of the exponent. That is the
// code's value times a tiny power of two, 0.5 included, which is subnormal in both. A multiplication does the rest.
template <class T>
struct Mxfp4Fragment {
    using P = Pairs<T>;
    static constexpr int CODE_BYTES = PANEL_COLUMNS * BLOCK_ROWS / 2, BYTES = CODE_BYTES + PANEL_COLUMNS * BLOCK_ROWS / 32;
    // One bf16 cannot hold 2^126 times a scale above 2. So fragments are too small by this factor, and the caller
    // multiplies its sums by it.
    static constexpr float SUM_SCALE = P::IS_BF16 ? 65536 : 1;

    u32 words[8];      // two for each group of 32 rows
    u32 scales[2][2];  // for each column: groups 0 and 2, then 1 and 3

    template <int BLOCK_COLUMNS = PANEL_COLUMNS>
    KC_DEVICE void load(u32 block, int strip, const Packing&) {
        const u32 codes = block + (strip * 8 * WARP + lane_id() * 4) * 4;
#pragma unroll
        for (int i = 0; i < 8; i += 4) {
            u32* w = words + i;
            asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(codes + i * WARP * 4));
        }
        u32 exponents[2];
        asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                     : "=r"(exponents[0]), "=r"(exponents[1]) : "r"(block + BLOCK_COLUMNS * BLOCK_ROWS / 2 + (strip * STRIP_COLUMNS + lane_id() / 4 * 2) * 4));
#pragma unroll
        for (int column = 0; column < 2; ++column) {
            const u32 bytes = exponents[column];
            if constexpr (P::IS_BF16) {
                const u32 biased = bytes + (126 - 16) * 0x01010101;  // exponents are at most 139, so nothing carries
                scales[column][0] = biased << 7 & 0x7F807F80;
                scales[column][1] = biased >> 1 & 0x7F807F80;
            } else {  // eight times the scale, so that every weight that fp16 can hold has a scale that it can
                const auto scale = [&](int group) { return __uint_as_float(((bytes >> 8 * group & 255) + 3) << 23); };
                scales[column][0] = pack<T>(scale(0), scale(2));
                scales[column][1] = pack<T>(scale(1), scale(3));
            }
        }
    }

    // Decodes the fragment for rows 16 * step to 16 * step + 15 of the block, divided by SUM_SCALE.
    KC_DEVICE void decode(u32 (&fragment)[4], int step) const {
        const int group = step / 2;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            u32 pair = codes(4 * step + i);
            if constexpr (!P::IS_BF16) pair = P::multiply(pair * 9 & 0x8E008E00, 0x68006800);  // up three bits, then times 2^11
            fragment[i] = P::multiply(pair, P::broadcast_half(scales[i % 2][group % 2], group / 2));
        }
    }

    // Returns two codes, as bf16 values times 2^-126. Three pairs fit each word whole, and two more fit the gaps of both.
    KC_DEVICE u32 codes(int index) const {
        const u32 first = words[index / 8 * 2], second = words[index / 8 * 2 + 1];
        u32 gaps;  // written in C++, this is taken apart into more instructions
        asm("lop3.b32 %0, %1, %2, 0x06030603, 0xE4;" : "=r"(gaps) : "r"(first), "r"(second));
        const int place = index % 8, turn = 0xE8C62A40 >> 4 * place & 15;
        const u32 word = place < 3 ? first : place < 6 ? second : gaps;
        // A plain shift can go to the multiplier, which has less to do.
        return (turn <= 6 ? word << turn : __funnelshift_l(word, word, turn)) & 0x81C081C0;
    }
};

}  // namespace kc
