// Packed quantised weights, version 1, and their decoding into tensor-core fragments. docs/quantized.md has the layout.
#pragma once
#include "numeric.cuh"

namespace kc {

// A matrix is a row of panels, each a column of blocks. A block has one width, and four strips: one for each warp.
constexpr int PANEL_COLUMNS = 64, BLOCK_ROWS = 128, STRIP_COLUMNS = 16;
constexpr int BLOCK_STEPS = BLOCK_ROWS / 16;
constexpr int SMALLEST_GROUP = 32;

// Consecutive blocks of one width.
struct WidthSegment {
    int bits, end;
};

// The layout of one packed weight. Manifests fill it as the struct `packing`.
struct Packing {
    static constexpr int WIDTHS = 6;
    int ends[WIDTHS];  // the block at which each width ends, widest first
    int groups;        // in a block: 1, 2 or 4
    int zeros;         // whether zero points are stored; otherwise they are half the range

    static KC_DEVICE constexpr int width(int index) { return 0x234568 >> 4 * index & 15; }

    KC_DEVICE int blocks() const { return ends[WIDTHS - 1]; }

    KC_DEVICE u32 block_bytes(int bits) const { return PANEL_COLUMNS * (BLOCK_ROWS / 8 * bits + groups * (2 + zeros)); }

    // Returns a block's offset in bytes within its panel.
    KC_DEVICE u32 offset(int block) const {
        u32 bytes = 0;
#pragma unroll
        for (int i = 0; i < WIDTHS; ++i) bytes += (min(block, ends[i]) - (i ? min(block, ends[i - 1]) : 0)) * block_bytes(width(i));
        return bytes;
    }

    KC_DEVICE u32 panel_bytes() const { return offset(blocks()); }

    // Returns the blocks from `block` until the width changes, or until `end`.
    KC_DEVICE WidthSegment segment(int block, int end) const {
        WidthSegment found{width(WIDTHS - 1), end};
#pragma unroll
        for (int i = WIDTHS - 2; i >= 0; --i)
            if (block < ends[i]) found = {width(i), min(ends[i], end)};
        return found;
    }
};

// Arithmetic on two 16-bit floats in a word.
template <class T>
struct Pairs {
    static constexpr bool IS_BF16 = is_same<T, bf16>;
    // 128 in bf16 and 1024 in fp16, where a step of the mantissa is 1: ORing a code into it adds the code.
    static constexpr u32 BASE = IS_BF16 ? 0x43004300 : 0x64006400;

    static KC_DEVICE u32 subtract(u32 a, u32 b) {
        if constexpr (IS_BF16)  // sm80 has only the fused form
            asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xBF80BF80));
        else
            asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
    }

    static KC_DEVICE u32 multiply(u32 a, u32 b) {
        if constexpr (IS_BF16)
            asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
        else
            asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        return a;
    }

    // Returns the low BITS of each half as floats, plus a constant that depends only on BITS. It is exact.
    template <int BITS>
    static KC_DEVICE u32 to_biased_floats(u32 codes) {
        if constexpr (IS_BF16 && BITS == 8)  // the top bit lands on the exponent, and picks 256 or 128 to take away
            return subtract(to_biased_floats<7>(codes), (~codes & 0x00800080) | BASE);
        u32 biased;  // written in C++, this takes two instructions
        asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(biased) : "r"(codes), "n"(((1 << BITS) - 1) * 0x10001), "r"(BASE));
        return biased;
    }

    // Returns one half of a pair, copied to both halves.
    static KC_DEVICE u32 broadcast_half(u32 pair, int half) {
        u32 both;
        if (half)
            asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(both) : "r"(pair));
        else
            asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(both) : "r"(pair));
        return both;
    }
};

// A lane's part of one strip: two adjacent columns, as rows l / 4 and l / 4 + 8 of the A operand of mma or wgmma.
// With ONE_GROUP, the block must have a single group, and its scales are read once.
template <class T, int BITS, bool ONE_GROUP>
struct PackedFragment {
    static constexpr int WORDS = 2 * BITS, VECTOR = BITS % 2 ? 2 : 4;
    static constexpr int PARTS = ONE_GROUP ? 1 : BLOCK_ROWS / SMALLEST_GROUP;
    u32 words[WORDS], scales[PARTS], zeros[PARTS];

    // Loads the codes, scales and zero points from a block in shared memory, which may have fewer columns than a panel.
    template <int BLOCK_COLUMNS = PANEL_COLUMNS>
    KC_DEVICE void load(u32 block, int strip, const Packing& packing) {
        const u32 lane = lane_id();
        const u32 codes = block + (strip * WORDS * WARP + lane * VECTOR) * 4;
#pragma unroll
        for (int i = 0; i < WORDS; i += VECTOR) {
            u32* w = words + i;
            if constexpr (VECTOR == 4)
                asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                             : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(codes + i * WARP * 4));
            else
                asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(codes + i * WARP * 4));
        }
        const u32 groups = ONE_GROUP ? 1 : packing.groups, column = strip * STRIP_COLUMNS + lane / 4 * 2;
        const u32 table = block + BLOCK_COLUMNS * BLOCK_ROWS / 8 * BITS;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const u32 first = part * groups / PARTS * BLOCK_COLUMNS;
            asm volatile("ld.shared.u32 %0, [%1];" : "=r"(scales[part]) : "r"(table + 2 * (first + column)));
            u32 points = 0x0101 << (BITS - 1);
            asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.u16 %0, [%1]; }"
                         : "+r"(points) : "r"(table + 2 * BLOCK_COLUMNS * groups + first + column), "r"(packing.zeros));
            zeros[part] = Pairs<T>::IS_BF16 && BITS == 8 ? Pairs<T>::template to_biased_floats<8>(__byte_perm(points, 0, 0x4140))
                                                       : __byte_perm(points, Pairs<T>::BASE, 0x5150);
        }
    }

    // Decodes the fragment for rows 16 * step to 16 * step + 15 of the block. Each weight is rounded once.
    KC_DEVICE void decode(u32 (&fragment)[4], int step) const {
        using P = Pairs<T>;
        const int part = step * PARTS / BLOCK_STEPS;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 centred = P::subtract(P::template to_biased_floats<BITS>(codes(4 * step + i)), P::broadcast_half(zeros[part], i % 2));
            fragment[i] = P::multiply(centred, P::broadcast_half(scales[part], i % 2));
        }
    }

    // The low halves of the words are one stream of codes and the high halves another, so a shift serves two codes.
    KC_DEVICE u32 codes(int index) const {
        const int word = index * BITS / 16, shift = index * BITS % 16;
        if (shift + BITS <= 16) return words[word] >> shift;
        const u32 first = (0xFFFF >> shift) * 0x10001;
        return (words[word] >> shift & first) | (words[word + 1] << (16 - shift) & ~first);
    }
};

template <class S>
struct FragmentType {
    using type = S;
};

// Calls `body` with the FragmentType for blocks of this width. The commonest packing has a type of its own.
template <class T, class Body>
KC_DEVICE void with_fragment_type(int bits, const Packing& packing, Body body) {
    if (bits == 4 && packing.groups == 1) body(FragmentType<PackedFragment<T, 4, true>>{});
    else if (bits == 4) body(FragmentType<PackedFragment<T, 4, false>>{});
    else if (bits == 2) body(FragmentType<PackedFragment<T, 2, false>>{});
    else if (bits == 3) body(FragmentType<PackedFragment<T, 3, false>>{});
    else if (bits == 5) body(FragmentType<PackedFragment<T, 5, false>>{});
    else if (bits == 6) body(FragmentType<PackedFragment<T, 6, false>>{});
    else body(FragmentType<PackedFragment<T, 8, false>>{});
}

}  // namespace kc
