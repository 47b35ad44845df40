// The epilogue language's operations in fp32. A comparison is 1 or 0.
#pragma once
#include "../common.cuh"

namespace kc::fused::op {

KC_DEVICE float add_(float a, float b) { return a + b; }
KC_DEVICE float sub_(float a, float b) { return a - b; }
KC_DEVICE float mul_(float a, float b) { return a * b; }
KC_DEVICE float neg_(float a) { return -a; }
KC_DEVICE float lt_(float a, float b) { return a < b; }
KC_DEVICE float le_(float a, float b) { return a <= b; }
KC_DEVICE float eq_(float a, float b) { return a == b; }
KC_DEVICE float ne_(float a, float b) { return a != b; }
KC_DEVICE float where_(float test, float a, float b) { return test != 0 ? a : b; }
KC_DEVICE float min_(float a, float b) { return fminf(a, b); }
KC_DEVICE float max_(float a, float b) { return fmaxf(a, b); }
KC_DEVICE float clamp_(float x, float low, float high) { return fminf(fmaxf(x, low), high); }
KC_DEVICE float pow_(float a, float b) { return b == 2 ? a * a : powf(a, b); }
KC_DEVICE float abs_(float x) { return fabsf(x); }
KC_DEVICE float sqrt_(float x) { return sqrtf(x); }
KC_DEVICE float tanh_(float x) { return tanhf(x); }
KC_DEVICE float erf_(float x) { return erff(x); }
KC_DEVICE float floor_(float x) { return floorf(x); }
KC_DEVICE float relu_(float x) { return x < 0 ? 0 : x; }

// The rest have two forms. PRECISE is set when an output is fp32. Otherwise they use the hardware's approximations,
// whose error the rounding to 16 bits hides.

template <bool PRECISE>
KC_DEVICE float div_(float a, float b) { return PRECISE ? a / b : __fdividef(a, b); }

template <bool PRECISE>
KC_DEVICE float exp_(float x) { return PRECISE ? expf(x) : __expf(x); }

template <bool PRECISE>
KC_DEVICE float log_(float x) { return PRECISE ? logf(x) : __logf(x); }

template <bool PRECISE>
KC_DEVICE float sigmoid_(float x) {
#ifndef __HIP__
    if constexpr (!PRECISE) {
        // Flushing subnormals saves three instructions, and changes no result by more than 2^-126.
        float power, result;
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
        return result;
    }
#endif
    return 1 / (1 + expf(-x));
}

template <bool PRECISE>
KC_DEVICE float silu_(float x) { return x * sigmoid_<PRECISE>(x); }

// For a negative x, 1 + erf(x) cancels and erfc(-x) does not.
template <bool PRECISE>
KC_DEVICE float gelu_(float x) { return 0.5f * x * (PRECISE ? erfcf(x * -0.70710678f) : 1 + erff(x * 0.70710678f)); }

// (1 + tanh(t)) / 2 is sigmoid(2 * t), which does not cancel. The hardware's tanh is good to 11 bits.
template <bool PRECISE>
KC_DEVICE float gelu_tanh_(float x) {
    float t = x * (0.79788456f + 0.035677408f * x * x);
#ifndef __HIP__
    if constexpr (!PRECISE) {
        asm("tanh.approx.f32 %0, %0;" : "+f"(t));
        return 0.5f * x * t + 0.5f * x;
    }
#endif
    return x * sigmoid_<true>(2 * t);
}

}  // namespace kc::fused::op
