// A gated epilogue makes each output from two sums, one of the weight's gate half and one of its up half. Its kernels define
// FUSED_GATED. They keep the tiles of the plain product, whose N counts both halves, and fill each tile from both.
#pragma once
#include "../common.cuh"

namespace kc::fused {

template <class V>
struct Halves {
    V gate, up;
};

// HALVES is the number of sums for each output. sums() returns those of one output, which are `apart` in the accumulators.
#ifdef FUSED_GATED
enum { HALVES = 2 };
KC_DEVICE Halves<float> sums(const float* acc, int apart) { return {acc[0], acc[apart]}; }
#else
enum { HALVES = 1 };
KC_DEVICE float sums(const float* acc, int) { return acc[0]; }
#endif

}  // namespace kc::fused
