// The parts of the online softmax that all variants share. Logits are in units of log 2.
#pragma once
#include "queries.cuh"

// The maximum before any token. It is finite, so that no difference of two maxima is NaN.
constexpr float LOWEST = -3.4e38f;

KC_DEVICE float minus_infinity() { return __uint_as_float(0xFF800000); }

KC_DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// A row's final scale and log-sum, from its maximum and sum over all tokens. The sink is added here, once.
// A row that saw no token gives zeros.
struct Normaliser {
    float top, sum, scale;

    KC_DEVICE Normaliser(const Arguments& args, const Row& row, float maximum, float total)
        : top(maximum), sum(total), scale(args.v_scale) {
        if constexpr (with_sinks) {
            const float sink = __fmul_rn(args.sinks[row.head], LOG2_E), decay = exp2_fast(top - fmaxf(top, sink));
            top = fmaxf(top, sink), sum = fmaf(sum, decay, exp2_fast(sink - top)), scale *= decay;
        }
        scale = sum == 0 ? 0 : __fdividef(scale, sum);
    }

    KC_DEVICE float log_sum() const { return (top + log2f(sum)) / LOG2_E; }
};
