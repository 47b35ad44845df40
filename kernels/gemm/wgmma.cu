// D = A * B^T on Hopper, in bf16, fp16 or tf32.
#define CLIPPED 1
#include "gemm/block.cuh"

using namespace kc;

extern "C" __global__ void __launch_bounds__(gemm::THREADS, 1)
gemm_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap d,
           const __grid_constant__ TensorMap a_tail, const __grid_constant__ TensorMap b_tail,
           int batch, int m, int n, int k, gemm::LaunchParams params, bool across_m KC_AND_EPILOGUE) {
    gemm::Tensors tensors{a, b, d, n, k};
    tensors.a_tail = &a_tail, tensors.b_tail = &b_tail;
    gemm::run(params.dense_schedule(batch, m, n, across_m), tensors, params, KC_EPILOGUE);
}
