// Follows the contiguous GEMM, which multiplies a whole tile by the matrix of its first row's group. This computes again any
// row that has another group. Usually there is none, and it only reads the groups.
#include "gemm/operand.cuh"
#include "pdl.cuh"
#include "sm80/mma.cuh"

using namespace kc;
using Input = dtype;
using Operand = gemm::BatchedMatrix<const Input>;
using Scales = gemm::BatchedMatrix<const float>;

constexpr int WARPS = 8, FRAGMENTS = 8;  // a warp takes 16 rows, and this many times 8 columns at a time

// Returns 16 bytes of a row, or zeros past K.
static KC_DEVICE uint4 load(const Input* row, int column, int k) { return column < k ? *reinterpret_cast<const uint4*>(row + column) : uint4{}; }

// Writes those of the lane's two rows that are in `group`. Operands go straight from memory to mma.sync, since K may be in any
// order that is the same for both.
static KC_DEVICE void multiply(const Operand& a, const Operand& b, const Scales& a_scales, const Scales& b_scales, const gemm::BatchedMatrix<bf16>& d,
                               const int (&rows)[2], const int (&own)[2], int group, int first_column, int n, int k) {
    constexpr int EACH = 16 / sizeof(Input);
    float acc[FRAGMENTS][4] = {};
    for (int first = 0; first < k; first += 4 * EACH) {
        const int at = first + lane_id() % 4 * EACH;
        const uint4 top = load(a.at(0, rows[0], 0), at, k), bottom = load(a.at(0, rows[1], 0), at, k);
        float factors[2] = {1, 1};
        if constexpr (sizeof(Input) == 1)
            for (int i = 0; i < 2; ++i) factors[i] = *a_scales.at(0, rows[i], first / 128) * *b_scales.at(group, first_column / 128, first / 128);
#pragma unroll
        for (int j = 0; j < FRAGMENTS; ++j) {
            const uint4 weights = load(b.at(group, min(first_column + 8 * j + lane_id() / 4, n - 1), 0), at, k);
            float sums[4] = {};
            mma<Input>(sums, {top.x, bottom.x, top.y, bottom.y}, weights.x, weights.y);
            mma<Input>(sums, {top.z, bottom.z, top.w, bottom.w}, weights.z, weights.w);
#pragma unroll
            for (int i = 0; i < 4; ++i) acc[j][i] += sums[i] * factors[i / 2];
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; ++i)
        if (const int column = first_column + i / 2 * 8 + lane_id() % 4 * 2; own[i % 2] == group && column < n)
            store_pair(d.at(0, rows[i % 2], column), acc[i / 2][i % 2 * 2], acc[i / 2][i % 2 * 2 + 1]);
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP)
gemm_grouped_unaligned(Operand a, Operand b, Scales a_scales, Scales b_scales, gemm::BatchedMatrix<bf16> d, const int* row_groups, int row_count,
                       int groups, int n, int k, int tile_rows) {
    allow_next_kernel();
    // The GEMM lets this kernel start only once all that came before it has finished, so the groups are ready.
    int rows[2], own[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int row = (blockIdx.x * WARPS + threadIdx.x / WARP) * 16 + 8 * i + lane_id() / 4;
        rows[i] = min(row, row_count - 1), own[i] = row_groups[rows[i]];
        if (row >= row_count || own[i] < 0 || own[i] >= groups || own[i] == row_groups[rows[i] / tile_rows * tile_rows]) own[i] = -1;
    }
    wait_for_previous_kernel();
    for (int group; (group = __reduce_max_sync(~0u, max(own[0], own[1]))) >= 0;) {
        for (int column = blockIdx.y * 8 * FRAGMENTS; column < n; column += gridDim.y * 8 * FRAGMENTS)
            multiply(a, b, a_scales, b_scales, d, rows, own, group, column, n, k);
        for (int& each : own) each = each == group ? -1 : each;
    }
}
