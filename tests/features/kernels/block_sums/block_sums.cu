template <int Count, class Value>
struct Staging {
    char padding[60000];  // more than a kernel may have without asking
    Value values[Count];
};

// Writes one sum for each block.
template <int Block>
__global__ void block_sums(float* sums, const float* x, int n, bool skips_last) {
    extern __shared__ float memory[];
    auto& staging = *reinterpret_cast<Staging<Block, float>*>(memory);
    const int i = blockIdx.x * Block + threadIdx.x;
    staging.values[threadIdx.x] = i < n ? x[i] : 0;
    __syncthreads();
    if (threadIdx.x != 0 || (skips_last && blockIdx.x == gridDim.x - 1)) return;
    double sum = 0;
    for (const float value : staging.values) sum += value;
    sums[blockIdx.x] = sum;
}
