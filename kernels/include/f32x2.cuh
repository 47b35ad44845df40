// Arithmetic on pairs of floats: one packed instruction on sm100 and later, and two scalar ones with the same bits before.
#pragma once
#include "common.cuh"

namespace kc {

enum class Rounding : char { nearest = 'n', zero = 'z', down = 'm', up = 'p' };

// FTZ flushes subnormal inputs and results to zero. The rounding is always spelled out, so a mul and an add never fuse.
template <Rounding ROUNDING = Rounding::nearest, bool FTZ = false>
class F32x2 {
    static constexpr char FMA[] = "fma", ADD[] = "add", MUL[] = "mul";
    static constexpr char MODE[] = {'.', 'r', char(ROUNDING), 0}, FLUSHING[] = ".ftz.f32", GRADUAL[] = ".f32";

    template <const char* NAME, class Bits>
    static KC_DEVICE Bits instruction(Bits a, Bits b, Bits c) {
#define KC_F32X2(SUFFIX, KIND) \
    asm("%4%5%6" SUFFIX ";" : "=" KIND(a) : KIND(a), KIND(b), KIND(c), "C"(NAME), "C"(MODE), "C"(FTZ ? FLUSHING : GRADUAL))
        if constexpr (sizeof(Bits) == 8 && NAME == FMA) KC_F32X2("x2 %0, %1, %2, %3", "l");
        if constexpr (sizeof(Bits) == 8 && NAME != FMA) KC_F32X2("x2 %0, %1, %2", "l");
        if constexpr (sizeof(Bits) == 4 && NAME == FMA) KC_F32X2(" %0, %1, %2, %3", "f");
        if constexpr (sizeof(Bits) == 4 && NAME != FMA) KC_F32X2(" %0, %1, %2", "f");
#undef KC_F32X2
        return a;
    }

    template <const char* NAME>
    static KC_DEVICE float2 apply(float2 a, float2 b, float2 c = {}) {
#if __CUDA_ARCH__ >= 1000
        const auto bits = [](float2 pair) { return __builtin_bit_cast(u64, pair); };
        return __builtin_bit_cast(float2, instruction<NAME>(bits(a), bits(b), bits(c)));
#else
        return {instruction<NAME>(a.x, b.x, c.x), instruction<NAME>(a.y, b.y, c.y)};
#endif
    }

public:
    static KC_DEVICE float2 fma(float2 a, float2 b, float2 c) { return apply<FMA>(a, b, c); }
    static KC_DEVICE float2 add(float2 a, float2 b) { return apply<ADD>(a, b); }
    static KC_DEVICE float2 mul(float2 a, float2 b) { return apply<MUL>(a, b); }
};

}  // namespace kc
