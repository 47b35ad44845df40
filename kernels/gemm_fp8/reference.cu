// The product of the dequantised inputs in fp32, for the dense and the grouped GEMM. It shares nothing with the kernels
// that it checks, and is itself tested against float64 NumPy.
//
// Each element also gets a scale for its tolerance: the root of the sum of its terms' squares, which is the size that
// the element would have on average, however widely the blocks' scales vary.
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#ifdef FUSED
#include "fused/reference.cuh"
#endif

using i64 = long long;

#ifdef dtype_bf16
using Element = __nv_bfloat16;
#else
using Element = __nv_fp8_e4m3;
#endif

struct Operand {
    const Element* data;
    const float* scales;  // null for bf16
    i64 layer_stride, row_stride, k_stride;  // of the scales
};

static __device__ float element(const Operand& x, i64 layer, i64 rows, i64 row, int rows_per_scale, i64 k, i64 column) {
    if (row >= rows || column >= k) return 0;
    const i64 scale = layer * x.layer_stride + row / rows_per_scale * x.row_stride + column / 128 * x.k_stride;
    return float(x.data[(layer * rows + row) * k + column]) * (x.scales ? x.scales[scale] : 1);
}

#if defined(layout_masked)
constexpr bool LAYERED = true;
static __device__ bool belongs(const int* counts, i64 row, int group) { return row < counts[group]; }
#else
constexpr bool LAYERED = false;
#if defined(layout_contiguous)
static __device__ bool belongs(const int* row_groups, i64 row, int group) { return row_groups[row] == group; }
#elif defined(layout_offsets)
static __device__ bool belongs(const int* offsets, i64 row, int group) { return offsets[group] <= row && row < offsets[group + 1]; }
#else
static __device__ bool belongs(const int*, i64, int) { return true; }
#endif
#endif

// What becomes of rows in no group. The product then marks its own rows as checked.
extern "C" __global__ void mark_all(unsigned char* marks, i64 count, int mark) {
    for (i64 i = blockIdx.x * i64(blockDim.x) + threadIdx.x; i < count; i += gridDim.x * blockDim.x) marks[i] = mark;
}

// A block of 16 x 16 threads computes 64 x 64 elements, for the rows that belong to the group blockIdx.y.
extern "C" __global__ void scaled_reference(Operand a, Operand b, float* d, float* scale, i64 rows, i64 n, i64 k
#ifdef GROUPED
                                            , const int* grouping, unsigned char* marks) {
#else
#ifdef FUSED
                                            , const kc::fused::Reference fused
#endif
) {
    const int* grouping = nullptr;
    unsigned char* marks = nullptr;
#endif
    __shared__ float a_tile[64][17], b_tile[64][17];
    const i64 across = (n + 63) / 64, row = blockIdx.x / across * 64, column = blockIdx.x % across * 64;
    const int x = threadIdx.x, y = threadIdx.y, group = blockIdx.y, layer = LAYERED ? group : 0;
    bool mine[4];
    for (int i = 0; i < 4; ++i) mine[i] = row + 16 * i + y < rows && belongs(grouping, row + 16 * i + y, group);
    if (!__syncthreads_or(mine[0] || mine[1] || mine[2] || mine[3])) return;

    float sums[4][4] = {}, squares[4][4] = {};
    for (i64 first = 0; first < k; first += 16) {
        for (int i = y; i < 64; i += 16) {
            a_tile[i][x] = element(a, layer, rows, row + i, 1, k, first + x);
            b_tile[i][x] = element(b, group, n, column + i, 128, k, first + x);
        }
        __syncthreads();
        for (int step = 0; step < 16; ++step)
            for (int i = 0; i < 4; ++i)
                for (int j = 0; j < 4; ++j) {
                    const float term = a_tile[16 * i + y][step] * b_tile[16 * j + x][step];
                    sums[i][j] += term, squares[i][j] += term * term;
                }
        __syncthreads();
    }
    for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) {
            if (!mine[i] || column + 16 * j + x >= n) continue;
#ifdef FUSED
            fused.store(sums[i][j], 0.01 * sqrtf(squares[i][j]), row + 16 * i + y, column + 16 * j + x);  // the manifest's tolerance
#else
            const i64 at = (layer * rows + row + 16 * i + y) * n + column + 16 * j + x;
            d[at] = sums[i][j], scale[at] = sqrtf(squares[i][j]);
            if (marks) marks[at] = 0;
#endif
        }
}
