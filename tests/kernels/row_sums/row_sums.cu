__constant__ float weights[1024];

namespace demo {

struct Matrix {
    int rows;
    const float* data;
    long long stride;
    int columns_each;
};

template <int THREADS>
__global__ void __launch_bounds__(THREADS) partial_sums(Matrix x, float* parts, unsigned* blocks_done, unsigned* flag) {
    const int row = blockIdx.x * THREADS + threadIdx.x, first = blockIdx.y * x.columns_each;
    if (threadIdx.x == 0) atomicAdd(blocks_done, 1), atomicAdd(flag, 1);
    if (row >= x.rows) return;
    float sum = 0;
    for (int j = first; j < first + x.columns_each; ++j) sum += x.data[row * x.stride + j] * weights[j];
    parts[blockIdx.y * x.rows + row] = sum;
}

// Row 0 is wrong unless both counters began at zero.
__global__ void finish(float* sums, const float* parts, const float* bias, int m, int splits, float alpha,
                       const unsigned* blocks_done, unsigned* flag, bool resets) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= m) return;
    float sum = 0;
    for (int part = 0; part < splits; ++part) sum += parts[part * m + row];
    if (row == 0 && (*blocks_done != gridDim.x * splits || *flag != *blocks_done)) sum += 1000;
    if (row == 0 && resets) *flag = 0;
    sums[row] = alpha * sum + (bias ? bias[row] : 0);
}

}  // namespace demo
