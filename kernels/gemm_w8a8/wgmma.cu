// D = A * B^T on Hopper, in int8 or e4m3 with a scale for each row of A and of B.
#include "gemm/block.cuh"

using namespace kc;

extern "C" __global__ void __launch_bounds__(gemm::THREADS, 1)
gemm_w8a8_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap d,
                const __grid_constant__ gemm::RowScales<dtype> scales, int k, gemm::LaunchParams params, bool across_m KC_AND_EPILOGUE) {
    gemm::Tensors tensors{a, b, d, scales.n, k};
    tensors.row_scales = &scales;
    gemm::run(params.dense_schedule(1, scales.m, scales.n, across_m), tensors, params, KC_EPILOGUE);
}
