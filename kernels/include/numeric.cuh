// The narrow float types, as bits with conversions. They have the manifest's names, so `kc::dtype` is the right type.
#pragma once
#include "common.cuh"

namespace kc {

struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};
struct e4m3 {
    u8 bits;
};
using i8 = signed char;
using f32 = float;
using tf32 = float;  // which tensor cores may round to 11 bits

KC_DEVICE float to_float(float x) { return x; }
KC_DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

#ifdef __HIP__

KC_DEVICE float to_float(f16 x) { return __builtin_bit_cast(_Float16, x.bits); }

template <class T>
KC_DEVICE T from_float(float value) {
    const u32 bits = __float_as_uint(value);
    if constexpr (sizeof(T) == 4)
        return value;
    else if constexpr (is_same<T, bf16>)
        return {u16(value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
    else
        return {__builtin_bit_cast(u16, _Float16(value))};
}

#else

KC_DEVICE float to_float(f16 x) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
    return value;
}

// Returns two values rounded to nearest, `low` in the low half.
template <class T>
KC_DEVICE u32 pack(float low, float high) {
    u32 pair;
    if constexpr (is_same<T, bf16>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <class T>
KC_DEVICE T from_float(float value) {
    if constexpr (sizeof(T) == 4)
        return value;
    else
        return {u16(pack<T>(value, 0))};
}

template <class T>
KC_DEVICE void store_pair(T* at, float left, float right) {
    if constexpr (sizeof(T) == 4)
        *reinterpret_cast<float2*>(at) = {left, right};
    else
        *reinterpret_cast<u32*>(at) = pack<T>(left, right);
}

#endif

}  // namespace kc
