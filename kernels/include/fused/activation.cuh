// The activations of an MLP, for kernels that choose one by name. They use the hardware's approximations, so their
// results are meant to be rounded to 16 bits or fewer.
#pragma once
#include "operations.cuh"

namespace kc::fused {

// relu2 is the square of ReLU. swiglu_oai is gpt-oss's: it clamps both halves at 7, and adds 1 to `up`.
enum class Activation { silu, gelu, gelu_tanh, relu2, swiglu_oai };

// Returns the activation of x. For swiglu_oai, that is what it does to the gate.
template <Activation A>
KC_DEVICE float activate(float x) {
    if constexpr (A == Activation::silu) {
        return op::silu_<false>(x);
    } else if constexpr (A == Activation::gelu) {
        return op::gelu_<false>(x);
    } else if constexpr (A == Activation::gelu_tanh) {
        // Unlike the hardware's tanh, a sigmoid keeps its relative precision where x is negative.
        return x * op::sigmoid_<false>(x * (1.59576912f + 0.071354816f * x * x));
    } else if constexpr (A == Activation::relu2) {
        return op::relu_(x) * op::relu_(x);
    } else {
        const float clamped = x > 7 ? 7 : x;  // fminf would turn a NaN into 7
        return clamped * op::sigmoid_<false>(1.702f * clamped);
    }
}

// Returns the activation of `gate`, times `up`.
template <Activation A>
KC_DEVICE float gated(float gate, float up) {
    if constexpr (A == Activation::swiglu_oai) up = (up > 7 ? 7 : up < -7 ? -7 : up) + 1;
    return activate<A>(gate) * up;
}

}  // namespace kc::fused
