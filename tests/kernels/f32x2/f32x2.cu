#include "f32x2.cuh"

using namespace kc;

template <bool FTZ, Rounding... MODES>
KC_DEVICE void apply(float2 a, float2 b, float2 c, float2*& results, int n) {
    ((results[0] = F32x2<MODES, FTZ>::fma(a, b, c), results[n] = F32x2<MODES, FTZ>::add(a, b),
      results[2 * n] = F32x2<MODES, FTZ>::mul(a, b), results += 3 * n), ...);
}

extern "C" __global__ void all_operations(const float2* operands, float2* results, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    const float2 a = operands[i], b = operands[n + i], c = operands[2 * n + i];
    results += i;
    apply<false, Rounding::nearest, Rounding::zero, Rounding::down, Rounding::up>(a, b, c, results, n);
    apply<true, Rounding::nearest, Rounding::zero, Rounding::down, Rounding::up>(a, b, c, results, n);
}
