// The wgmma instruction for each N. Inline PTX has no loops, so the accumulators' operand numbers are spelled out.
#pragma once
#include "../common.cuh"

namespace kc {

// `Op` supplies the text that depends on the element type: see sm90/wgmma.cuh.
template <int N>
struct WgmmaShape;

#define KC_ACC_8(FIRST, MORE) FIRST(0, 1, 2, 3)
#define KC_ACC_16(FIRST, MORE) KC_ACC_8(FIRST, MORE) MORE(4, 5, 6, 7)
#define KC_ACC_32(FIRST, MORE) KC_ACC_16(FIRST, MORE) MORE(8, 9, 10, 11) MORE(12, 13, 14, 15)
#define KC_ACC_48(FIRST, MORE) KC_ACC_32(FIRST, MORE) MORE(16, 17, 18, 19) MORE(20, 21, 22, 23)
#define KC_ACC_64(FIRST, MORE) KC_ACC_48(FIRST, MORE) MORE(24, 25, 26, 27) MORE(28, 29, 30, 31)
#define KC_ACC_80(FIRST, MORE) KC_ACC_64(FIRST, MORE) MORE(32, 33, 34, 35) MORE(36, 37, 38, 39)
#define KC_ACC_96(FIRST, MORE) KC_ACC_80(FIRST, MORE) MORE(40, 41, 42, 43) MORE(44, 45, 46, 47)
#define KC_ACC_112(FIRST, MORE) KC_ACC_96(FIRST, MORE) MORE(48, 49, 50, 51) MORE(52, 53, 54, 55)
#define KC_ACC_128(FIRST, MORE) KC_ACC_112(FIRST, MORE) MORE(56, 57, 58, 59) MORE(60, 61, 62, 63)
#define KC_ACC_144(FIRST, MORE) KC_ACC_128(FIRST, MORE) MORE(64, 65, 66, 67) MORE(68, 69, 70, 71)
#define KC_ACC_160(FIRST, MORE) KC_ACC_144(FIRST, MORE) MORE(72, 73, 74, 75) MORE(76, 77, 78, 79)
#define KC_ACC_176(FIRST, MORE) KC_ACC_160(FIRST, MORE) MORE(80, 81, 82, 83) MORE(84, 85, 86, 87)
#define KC_ACC_192(FIRST, MORE) KC_ACC_176(FIRST, MORE) MORE(88, 89, 90, 91) MORE(92, 93, 94, 95)
#define KC_ACC_208(FIRST, MORE) KC_ACC_192(FIRST, MORE) MORE(96, 97, 98, 99) MORE(100, 101, 102, 103)
#define KC_ACC_224(FIRST, MORE) KC_ACC_208(FIRST, MORE) MORE(104, 105, 106, 107) MORE(108, 109, 110, 111)
#define KC_ACC_240(FIRST, MORE) KC_ACC_224(FIRST, MORE) MORE(112, 113, 114, 115) MORE(116, 117, 118, 119)
#define KC_ACC_256(FIRST, MORE) KC_ACC_240(FIRST, MORE) MORE(120, 121, 122, 123) MORE(124, 125, 126, 127)

#define KC_FIRST_TEXT(a, b, c, d) "%" #a ", %" #b ", %" #c ", %" #d
#define KC_MORE_TEXT(a, b, c, d) ", " KC_FIRST_TEXT(a, b, c, d)
#define KC_FIRST_OPERANDS(a, b, c, d) "+f"(acc[a]), "+f"(acc[b]), "+f"(acc[c]), "+f"(acc[d])
#define KC_MORE_OPERANDS(a, b, c, d) , KC_FIRST_OPERANDS(a, b, c, d)
#define KC_FIRST_INTEGERS(a, b, c, d) "+r"(acc[a]), "+r"(acc[b]), "+r"(acc[c]), "+r"(acc[d])
#define KC_MORE_INTEGERS(a, b, c, d) , KC_FIRST_INTEGERS(a, b, c, d)

// The numbers after N are those of the operands that follow the accumulators. The form for int8 has two
// unused ones in place of `Op`'s text.
#define KC_WGMMA(N, TYPES, TAIL, ADD, B, A0, A1, A2, A3)                                                               \
    template <>                                                                                                        \
    struct WgmmaShape<N> {                                                                                             \
        template <class Op>                                                                                            \
        static KC_DEVICE void run(float (&acc)[N / 2], u64 a, u64 b, bool add) {                                       \
            asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N           \
                         "%" #TYPES " {" KC_ACC_##N(KC_FIRST_TEXT, KC_MORE_TEXT) "}, %" #A0 ", %" #B                   \
                         ", p, 1, 1%" #TAIL "; }"                                                                      \
                         : KC_ACC_##N(KC_FIRST_OPERANDS, KC_MORE_OPERANDS)                                             \
                         : "C"(Op::types), "C"(Op::shared_tail), "r"(int(add)), "l"(b), "l"(a));                       \
        }                                                                                                              \
        template <class Op>                                                                                            \
        static KC_DEVICE void run(float (&acc)[N / 2], const u32 (&a)[4], u64 b, bool add) {                           \
            asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N           \
                         "%" #TYPES " {" KC_ACC_##N(KC_FIRST_TEXT, KC_MORE_TEXT) "}, {" KC_FIRST_TEXT(A0, A1, A2, A3)  \
                         "}, %" #B ", p, 1, 1%" #TAIL "; }"                                                            \
                         : KC_ACC_##N(KC_FIRST_OPERANDS, KC_MORE_OPERANDS)                                             \
                         : "C"(Op::types), "C"(Op::register_tail), "r"(int(add)), "l"(b),                              \
                           "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                \
        }                                                                                                              \
        template <class Op>                                                                                            \
        static KC_DEVICE void run(int (&acc)[N / 2], u64 a, u64 b, bool add) {                                         \
            asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N           \
                         "k32.s32.s8.s8 {" KC_ACC_##N(KC_FIRST_TEXT, KC_MORE_TEXT) "}, %" #A0 ", %" #B                 \
                         ", p; }"                                                                                      \
                         : KC_ACC_##N(KC_FIRST_INTEGERS, KC_MORE_INTEGERS)                                             \
                         : "n"(0), "n"(0), "r"(int(add)), "l"(b), "l"(a));                                             \
        }                                                                                                              \
    };

KC_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
KC_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
KC_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
KC_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
KC_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
KC_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
KC_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
KC_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
KC_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
KC_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
KC_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
KC_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
KC_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
KC_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
KC_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
KC_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
KC_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)

}  // namespace kc
