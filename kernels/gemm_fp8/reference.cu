// The product of the dequantised inputs in fp32, for the dense and the grouped GEMM. It shares nothing with the kernels
// that it checks, and is itself tested against float64 NumPy.
//
// Each element also gets a scale for its tolerance: the root of the sum of its terms' squares, which is the size that
// the element would have on average, however widely the blocks' scales vary.
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include "reference_tile.cuh"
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
    i64 batch_stride, row_stride, column_stride;  // of the scales
};

static __device__ float element(const Operand& x, i64 batch_index, i64 rows, i64 row, int rows_per_scale, i64 k, i64 column) {
    const i64 scale = batch_index * x.batch_stride + row / rows_per_scale * x.row_stride + column / 128 * x.column_stride;
    return float(x.data[(batch_index * rows + row) * k + column]) * (x.scales ? x.scales[scale] : 1);
}

#if defined(layout_masked)
constexpr bool BATCHED = true;
static __device__ bool belongs(const int* counts, i64 row, int group) { return row < counts[group]; }
#else
constexpr bool BATCHED = false;
#if defined(layout_contiguous)
static __device__ bool belongs(const int* row_groups, i64 row, int group) { return row_groups[row] == group; }
#elif defined(layout_offsets)
static __device__ bool belongs(const int* offsets, i64 row, int group) { return offsets[group] <= row && row < offsets[group + 1]; }
#else
static __device__ bool belongs(const int*, i64, int) { return true; }
#endif
#endif

// Marks every row as belonging to no group. The product then marks its own rows as checked.
extern "C" __global__ void mark_all(unsigned char* marks, i64 count, int mark) {
    for (i64 i = blockIdx.x * i64(blockDim.x) + threadIdx.x; i < count; i += gridDim.x * blockDim.x) marks[i] = mark;
}

// A block computes a tile, for the rows that belong to the group blockIdx.y.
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
    const int group = blockIdx.y, batch_index = BATCHED ? group : 0;
    const auto of_a = [&](i64 row, i64 at) { return element(a, batch_index, rows, row, 1, k, at); };
    const auto of_b = [&](i64 column, i64 at) { return element(b, group, n, column, 128, k, at); };
    const auto error = [](float squares) { return 0.01 * sqrtf(squares); };  // the manifest's tolerance
#ifdef FUSED_GATED
    fused.store_gated(kc::ReferenceTile<>(blockIdx.x, rows, n / 2), k, of_a, [&](int half, i64 column, i64 at) { return of_b(half * n / 2 + column, at); },
                      [&](int, i64, float sum, float squares) { return fused.around(sum, error(squares)); });
#else
    kc::ReferenceTile<> tile(blockIdx.x, rows, n);
    bool has_rows = false;
    for (int i = 0; i < 4; ++i) has_rows |= tile.row(i) < rows && belongs(grouping, tile.row(i), group);
    if (!__syncthreads_or(has_rows)) return;

    tile.multiply(k, of_a, of_b);
    tile.each([&](i64 row, i64 column, float sum, float squares) {
        if (!belongs(grouping, row, group)) return;
#ifdef FUSED
        fused.store(sum, error(squares), row, column);
#else
        const i64 at = (batch_index * rows + row) * n + column;
        d[at] = sum, scale[at] = sqrtf(squares);
        if (marks) marks[at] = 0;
#endif
    });
#endif
}
