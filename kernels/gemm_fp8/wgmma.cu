// D = A * B^T on Hopper, in block-scaled FP8.
#include "gemm/block.cuh"

using namespace kc;

extern "C" __global__ void __launch_bounds__(gemm::THREADS, 1)
gemm_fp8_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap d,
               gemm::Scales a_scales, gemm::Scales b_scales, int m, int n, int k, gemm::LaunchParams params, bool across_m KC_AND_EPILOGUE) {
    gemm::run(params.dense_schedule(1, m, n, across_m), {a, b, d, n, k, a_scales, b_scales}, params, KC_EPILOGUE);
}
