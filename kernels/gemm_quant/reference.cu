// The weights decoded one at a time, and the product in fp32, unrounded. This shares nothing with the kernels that it
// checks, and is itself tested against float64 NumPy.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "reference_tile.cuh"
#ifdef FUSED
#include "fused/reference.cuh"
#endif

#ifdef dtype_bf16
using Element = __nv_bfloat16;
#else
using Element = __half;
#endif

struct Weights {
    const unsigned char* bytes;
    const int* order;
    int rows_of_width[6], rows, group, zeros;

    __device__ int input(int row) const { return order ? order[row] : row; }

    __device__ Element at(int row, long long column) const {
        const int widths[6] = {8, 6, 5, 4, 3, 2}, groups = 128 / group;
        long long panel_bytes = 0, start = 0;
        int bits = 0;
        for (int i = 0, first = 0; i < 6; first += rows_of_width[i++]) {
            const int block_bytes = 1024 * widths[i] + 64 * groups * (2 + zeros);
            if (first <= row && row < first + rows_of_width[i]) bits = widths[i], start = panel_bytes + (row - first) / 128 * block_bytes;
            panel_bytes += rows_of_width[i] / 128 * block_bytes;
        }
        const unsigned char* block = bytes + column / 64 * panel_bytes + start;
        const int r = row % 128, c = column % 64, lane = c % 16 / 2 * 4 + r % 8 / 2, vector = bits % 2 ? 2 : 4;
        int code = 0;
        for (int bit = 0; bit < bits; ++bit) {
            const int place = (r / 8 * 2 + c % 2) * bits + bit, word = place / 16;
            const int index = c / 16 * 64 * bits + (word / vector * 32 + lane) * vector + word % vector;
            code |= (reinterpret_cast<const unsigned*>(block)[index] >> (r % 2 * 16 + place % 16) & 1) << bit;
        }
        const unsigned char* table = block + 1024 * bits;
        const int entry = r / group * 64 + c, zero = zeros ? table[128 * groups + entry] : 1 << (bits - 1);
        return Element(float(code - zero) * float(reinterpret_cast<const Element*>(table)[entry]));
    }
};

extern "C" __global__ void gemm_quant_reference(const Element* x, Weights weights, const Element* bias, float* y, long long m,
                                                long long n, long long k
#ifdef FUSED
                                                , const kc::fused::Reference fused
#endif
) {
    const auto of_x = [&](long long row, int at) {
        const int input = weights.input(at);
        return 0 <= input && input < k ? float(x[row * k + input]) : 0;
    };
    kc::ReferenceTile<> tile(blockIdx.x, m, n);
    tile.multiply(weights.rows, of_x, [&](long long column, int at) { return float(weights.at(at, column)); });
    tile.each([&](long long row, long long column, float sum, float squares) {
        const float offset = bias ? float(bias[column]) : 0;
#ifdef FUSED
        // The manifest's tolerance, of the size that such a sum has on average.
        fused.store(sum + offset, 0.0005 * (1 + k / 16384.0) * sqrtf(squares + offset * offset), row, column);
#else
        y[row * n + column] = sum + offset;
#endif
    });
}

// A block takes one column of W, which is a row of `matrix`.
extern "C" __global__ void dequantize_reference(Weights weights, float* matrix, long long k) {
    for (int row = threadIdx.x; row < weights.rows; row += blockDim.x)
        if (const int input = weights.input(row); 0 <= input && input < k) matrix[blockIdx.x * k + input] = weights.at(row, blockIdx.x);
}
