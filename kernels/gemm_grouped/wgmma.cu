// D = A * B[group]^T on Hopper, in block-scaled FP8 or bf16, where each row of A has a group.
#include "gemm/block.cuh"
#include "gemm/grouped_schedule.cuh"

using namespace kc;

#if defined(layout_contiguous)
using Schedule = gemm::ContiguousSchedule;
KC_STATIC_ASSERT(128 % TILE_M == 0, "a tile must lie within one group");
#elif defined(layout_masked)
using Schedule = gemm::RaggedSchedule<false>;
#else
using Schedule = gemm::RaggedSchedule<true>;
#endif

extern "C" __global__ void __launch_bounds__(gemm::THREADS, 1)
gemm_grouped_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap d,
                   gemm::Scales a_scales, gemm::Scales b_scales, gemm::Output* d_data, i64 d_stride, const int* grouping,
                   int rows, int groups, int n, int k, bool across_m) {
    gemm::run(Schedule(grouping, rows, groups, n, across_m), {a, b, d, n, k, a_scales, b_scales, d_data, d_stride});
}
