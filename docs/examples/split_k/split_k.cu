// c = alpha * a @ b.T for a small c and a long k. One launch sums slices of k, and a second adds the slices up.
#include <cstdint>

namespace split_k {

struct Params {
    const float* a;
    const float* b;
    float* partial;  // [splits, m, n]
    std::int32_t m, n, k;
    std::int32_t splits;
    float alpha;
    float* c;
};

// A block of TILE x TILE threads takes one tile of c and one slice of k, DEPTH columns at a time.
template <int TILE, int DEPTH>
__global__ void __launch_bounds__(TILE * TILE) multiply(const Params p) {
    __shared__ float a[TILE][DEPTH + 1], b[TILE][DEPTH + 1];
    const std::int64_t row = blockIdx.y * TILE + threadIdx.y, first_column = blockIdx.x * TILE;
    const std::int64_t b_row = first_column + threadIdx.y, column = first_column + threadIdx.x;

    float sum = 0;
    for (std::int64_t k0 = blockIdx.z * DEPTH; k0 < p.k; k0 += p.splits * DEPTH) {
        for (int i = threadIdx.x; i < DEPTH; i += TILE) {
            a[threadIdx.y][i] = row < p.m && k0 + i < p.k ? p.a[row * p.k + k0 + i] : 0;
            b[threadIdx.y][i] = b_row < p.n && k0 + i < p.k ? p.b[b_row * p.k + k0 + i] : 0;
        }
        __syncthreads();
        for (int i = 0; i < DEPTH; ++i) sum += a[threadIdx.y][i] * b[threadIdx.x][i];
        __syncthreads();
    }
    if (row < p.m && column < p.n) p.partial[(std::int64_t(blockIdx.z) * p.m + row) * p.n + column] = sum;
}

template <int THREADS>
__global__ void __launch_bounds__(THREADS) reduce(const Params p) {
    const std::int64_t size = std::int64_t(p.m) * p.n, i = std::int64_t(blockIdx.x) * THREADS + threadIdx.x;
    if (i >= size) return;
    float sum = 0;
    for (int split = 0; split < p.splits; ++split) sum += p.partial[split * size + i];
    p.c[i] = p.alpha * sum;
}

}  // namespace split_k
