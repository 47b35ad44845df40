// D = A * B^T on Hopper, in bf16, fp16 or tf32.
#include "gemm/block.cuh"

using namespace kc;

extern "C" __global__ void __launch_bounds__(gemm::THREADS, 1)
gemm_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap d,
           int batch, int m, int n, int k, gemm::LaunchParams params, bool across_m KC_AND_EPILOGUE) {
    gemm::run(params.dense_schedule(batch, m, n, across_m), {a, b, d, n, k}, params, KC_EPILOGUE);
}
