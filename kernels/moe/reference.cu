// The expert layer in fp32, with nothing rounded but FP8's tokens. It shares nothing with the kernels that it checks, and is
// itself tested against float64 NumPy.
//
// Each element also gets a scale for its tolerance: the root of the sum of its terms' squares. A term counts as a little
// larger than it is, by what a small error in the first GEMM would do to it.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "reference_tile.cuh"
#include "reference_weights.cuh"

using i64 = long long;
using bf16 = __nv_bfloat16;
using f16 = __half;
using f32 = float;
using i32 = int;

enum Activation { silu, gelu, gelu_tanh, relu2, swiglu_oai };
enum GateOrder { gate_first, up_first, interleaved, none };

#ifdef weight_type_fp8
constexpr bool FP8 = true;
#else
constexpr bool FP8 = false;
#endif
#if defined(weight_type_dense) || defined(weight_type_fp8)
constexpr bool PACKED = false;
#else
constexpr bool PACKED = true;
#endif
#ifndef FOR_PEERS
#define FOR_PEERS 0
#endif

struct Matrix {
    const dtype* values;
    const __nv_fp8_e4m3* fp8_values;
    const unsigned char* panels;
    const float* scales;
    const dtype* bias;
    i64 expert_bytes;
    int n, k, per_channel, group, zeros;

    __device__ float at(i64 expert, i64 row, int column) const {
        [[maybe_unused]] const int rows = (k + 127) / 128 * 128;
#if defined(weight_type_int4)
        return float(kc::IntegerWeights<dtype>{panels + expert * expert_bytes, nullptr, {0, 0, 0, rows}, rows, group, zeros}.at(column, row));
#elif defined(weight_type_int8)
        return float(kc::IntegerWeights<dtype>{panels + expert * expert_bytes, nullptr, {rows}, rows, group, zeros}.at(column, row));
#elif defined(weight_type_mxfp4)
        return float(kc::Mxfp4Weights<dtype>{panels + expert * expert_bytes, nullptr, {}, rows}.at(column, row));
#else
        const i64 scale = per_channel ? expert * n + row : (expert * ((n + 127) / 128) + row / 128) * (rows / 128) + column / 128;
        const i64 index = (expert * n + row) * k + column;
        return FP8 ? float(fp8_values[index]) * scales[scale] : float(values[index]);
#endif
    }

    __device__ float bias_at(i64 expert, i64 row) const { return bias ? float(bias[expert * n + row]) : 0; }
};

struct Problem {
    const dtype* x;
    const id_type* ids;
    const routing_type* weights;
    const int* expert_map;
    Matrix w1, w2;
    int* lists;          // each expert's first place and count, and then the slots at those places
    float* activations;  // for each place its values, and their sizes; and then the tokens
    float *out, *scale;
    int m, top_k, experts, global_experts, weight_on_input;

    __device__ int count(int expert) const { return lists[2 * expert + 1]; }
    __device__ int slot(int expert, i64 row) const { return lists[2 * experts + lists[2 * expert] + row]; }
    __device__ float* h(int expert, i64 row) const { return activations + (lists[2 * expert] + row) * 2 * w2.k; }
    __device__ float* token(i64 index) const { return activations + i64(m) * top_k * 2 * w2.k + index * w1.k; }
};

static __device__ int thread_index() { return threadIdx.y * 16 + threadIdx.x; }

static __device__ float activated(float gate, float up) {
    if (activation == swiglu_oai) gate = fminf(gate, 7), up = fminf(fmaxf(up, -7), 7) + 1;
    if (gate_order == none) up = 1;
    switch (activation) {
        case silu: return up * gate / (1 + expf(-gate));
        case gelu: return up * gate * normcdff(gate);
        case gelu_tanh: return up * gate * (1 + tanhf(0.7978845608f * (gate + 0.044715f * gate * gate * gate))) / 2;
        case relu2: return gate > 0 ? up * gate * gate : 0;
        default: return up * gate / (1 + expf(-1.702f * gate));
    }
}

// Block i lists the slots of expert i, and copies token i and clears its output.
extern "C" __global__ void moe_reference_begin(Problem p) {
    __shared__ int earlier, found, largest;
    const int index = blockIdx.x, hidden = p.w1.k;
    const auto expert_of = [&](int slot) {
        const i64 id = p.ids[slot];
        return id < 0 || id >= p.global_experts ? -1 : p.expert_map ? p.expert_map[id] : int(id);
    };
    if (thread_index() == 0) earlier = found = largest = 0;
    __syncthreads();
    for (int slot = thread_index(); index < p.experts && slot < p.m * p.top_k; slot += 256)
        if (0 <= expert_of(slot) && expert_of(slot) < index) atomicAdd(&earlier, 1);
    for (int i = thread_index(); index < p.m && i < hidden; i += 256) atomicMax(&largest, __float_as_int(fabsf(float(p.x[i64(index) * hidden + i]))));
    __syncthreads();
    for (int slot = thread_index(); index < p.experts && slot < p.m * p.top_k; slot += 256)
        if (expert_of(slot) == index) p.lists[2 * p.experts + earlier + atomicAdd(&found, 1)] = slot;
    const float step = largest ? ldexpf(1, ilogbf(__int_as_float(largest)) - 7) : 1;
    for (int i = thread_index(); index < p.m && i < hidden; i += 256) {
        const float value = float(p.x[i64(index) * hidden + i]);
        p.token(index)[i] = FP8 && !FOR_PEERS ? float(__nv_fp8_e4m3(value / step)) * step : value;
        p.out[i64(index) * hidden + i] = p.scale[i64(index) * hidden + i] = 0;
    }
    __syncthreads();
    if (thread_index() == 0 && index < p.experts) p.lists[2 * index] = earlier, p.lists[2 * index + 1] = found;
}

// A block has 64 columns of the expert blockIdx.y, and some of its rows.
extern "C" __global__ void moe_reference_up(Problem p) {
    const int expert = blockIdx.y, width = p.w2.k;
    const auto row_of = [&](i64 column, int is_up) {
        return gate_order == none ? column : gate_order == interleaved ? 2 * column + is_up : (is_up == (gate_order == gate_first)) * width + column;
    };
    for (i64 top = blockIdx.z; top * 64 < p.count(expert); top += gridDim.z) {
        kc::ReferenceTile<> gate(top * gridDim.x + blockIdx.x, p.count(expert), width), up = gate;
        const auto multiply = [&](auto& tile, int is_up) {
            tile.multiply(p.w1.k, [&](i64 row, i64 at) { return p.token(p.slot(expert, row) / p.top_k)[at]; },
                          [&](i64 column, i64 at) { return p.w1.at(expert, PACKED && gate_order != none ? 2 * column + is_up : row_of(column, is_up), at); });
        };
        multiply(gate, 0);
        if (gate_order != none) multiply(up, 1);
#pragma unroll
        for (int element = 0; element < 16; ++element) {
            const int i = element / 4, j = element % 4;
            const i64 row = gate.row(i), column = gate.column(j);
            if (row >= gate.m || column >= width) continue;
            const float weight = p.weight_on_input ? float(p.weights[p.slot(expert, row)]) : 1;
            const float g = (gate.sums[i][j] + p.w1.bias_at(expert, row_of(column, 0))) * weight, dg = 0.1f * sqrtf(gate.squares[i][j]) * weight;
            const float u = (up.sums[i][j] + p.w1.bias_at(expert, row_of(column, 1))) * weight, du = 0.1f * sqrtf(up.squares[i][j]) * weight;
            const float value = activated(g, u), by_gate = activated(g + dg, u) - value, by_up = activated(g, u + du) - value;
            p.h(expert, row)[column] = value, p.h(expert, row)[width + column] = norm3df(value, by_gate, by_up);
        }
    }
}

extern "C" __global__ void moe_reference_down(Problem p) {
    const int expert = blockIdx.y, width = p.w2.k, hidden = p.w1.k;
    for (i64 top = blockIdx.z; top * 64 < p.count(expert); top += gridDim.z) {
        for (int of_sizes = 0; of_sizes < 2; ++of_sizes) {
            kc::ReferenceTile<> tile(top * gridDim.x + blockIdx.x, p.count(expert), hidden);
            tile.multiply(width, [&](i64 row, i64 at) { return p.h(expert, row)[of_sizes * width + at]; },
                          [&](i64 column, i64 at) { return p.w2.at(expert, column, at); });
            tile.each([&](i64 row, i64 column, float sum, float squares) {
                const int slot = p.slot(expert, row);
                const i64 at = i64(slot / p.top_k) * hidden + column;
                const float weight = p.weight_on_input ? 1 : float(p.weights[slot]), value = weight * (sum + p.w2.bias_at(expert, column));
                // An expert's output is rounded to 16 bits, which is 16 times finer than FP8.
                atomicAdd(p.scale + at, of_sizes ? weight * weight * squares : value * value / (FP8 ? 256 : 1));
                if (!of_sizes) atomicAdd(p.out + at, value);
            });
        }
    }
}

extern "C" __global__ void moe_reference_end(Problem p) {
    float* scale = p.scale + i64(blockIdx.x) * p.w1.k;
    for (int i = thread_index(); i < p.w1.k; i += 256) scale[i] = sqrtf(scale[i]) * (FOR_PEERS ? 3 : 1);
}
