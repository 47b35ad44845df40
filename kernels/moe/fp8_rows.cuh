// Rounds activations to e4m3. Scales are powers of two, so a value keeps its four leading bits whichever others share its
// scale, unless it is 2^13 times smaller than the largest of them.
#pragma once
#include "numeric.cuh"

namespace kc::moe {

// Eight 16-bit values.
template <class T>
struct Vector {
    uint4 words;

    KC_DEVICE float operator[](int i) const {
        const u32 pair = i < 2 ? words.x : i < 4 ? words.y : i < 6 ? words.z : words.w;
        return to_float(T{u16(pair >> i % 2 * 16)});
    }

    KC_DEVICE float largest() const {
        float found = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) found = fmaxf(found, fabsf((*this)[i]));
        return found;
    }
};

// The scale that brings the largest magnitude to between 128 and 256.
struct Fp8Scale {
    u32 exponent;

    KC_DEVICE explicit Fp8Scale(float largest) : exponent(max(__float_as_uint(largest) >> 23, 8u) - 7) {}

    KC_DEVICE float value() const { return __uint_as_float(exponent << 23); }

    template <class T>
    KC_DEVICE uint2 quantize(const Vector<T>& v) const {
        const float inverse = __uint_as_float((254 - exponent) << 23);
        u16 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(v[2 * i + 1] * inverse), "f"(v[2 * i] * inverse));
        return {pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16};
    }
};

// Returns the largest value among LANES adjacent lanes.
template <int LANES>
KC_DEVICE float largest_among(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

}  // namespace kc::moe
