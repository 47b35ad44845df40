// The weights decoded one at a time, and the product in fp32, unrounded. This shares nothing with the kernels that it
// checks, and is itself tested against float64 NumPy.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "reference_tile.cuh"
#include "reference_weights.cuh"
#ifdef FUSED
#include "fused/reference.cuh"
#endif

#ifdef dtype_bf16
using Element = __nv_bfloat16;
#else
using Element = __half;
#endif

#ifdef weight_format_mxfp4
using Weights = kc::Mxfp4Weights<Element>;
#else
using Weights = kc::IntegerWeights<Element>;
#endif

extern "C" __global__ void gemm_quant_reference(const Element* x, Weights weights, const Element* bias, float* y, long long m,
                                                long long n, long long k
#ifdef FUSED
                                                , const kc::fused::Reference fused
#elif defined(FOR_PEERS)
                                                , float* scale
#endif
) {
    const auto of_x = [&](long long row, int at) {
        const int input = weights.input(at);
        return 0 <= input && input < k ? float(x[row * k + input]) : 0;
    };
    // The manifest's tolerance, of the size that such a sum has on average.
    const auto error = [&](float squares, float offset) { return 0.0005 * (1 + k / 16384.0) * sqrtf(squares + offset * offset); };
#ifdef FUSED_GATED
    // The weight has the two halves' columns in turn, and the bias has one half and then the other.
    fused.store_gated(kc::ReferenceTile<>(blockIdx.x, m, n / 2), weights.rows, of_x,
                      [&](int half, long long column, int at) { return float(weights.at(at, 2 * column + half)); },
                      [&](int half, long long column, float sum, float squares) {
                          const float offset = bias ? float(bias[half * n / 2 + column]) : 0;
                          return fused.around(sum + offset, error(squares, offset));
                      });
#else
    kc::ReferenceTile<> tile(blockIdx.x, m, n);
    tile.multiply(weights.rows, of_x, [&](long long column, int at) { return float(weights.at(at, column)); });
    tile.each([&](long long row, long long column, float sum, float squares) {
        const float offset = bias ? float(bias[column]) : 0;
#ifdef FUSED
        fused.store(sum + offset, error(squares, offset), row, column);
#else
        y[row * n + column] = sum + offset;
#ifdef FOR_PEERS
        scale[row * n + column] = 160 * sqrtf(squares + offset * offset);
#endif
#endif
    });
#endif
}

// A block takes one column of W, which is a row of `matrix`.
extern "C" __global__ void dequantize_reference(Weights weights, float* matrix, long long k) {
    for (int row = threadIdx.x; row < weights.rows; row += blockDim.x)
        if (const int input = weights.input(row); 0 <= input && input < k) matrix[blockIdx.x * k + input] = weights.at(row, blockIdx.x);
}
