#include <cooperative_groups.h>

// Subtracts the mean from every element, in one launch whose blocks wait for each other.
extern "C" __global__ void center(float* y, const float* x, double* sums, int n) {
    extern __shared__ double of_thread[];
    const int first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
    double sum = 0;
    for (int i = first; i < n; i += step) sum += x[i];
    of_thread[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int thread = 1; thread < blockDim.x; ++thread) sum += of_thread[thread];
        sums[blockIdx.x] = sum;
    }
    cooperative_groups::this_grid().sync();
    double total = 0;
    for (int block = 0; block < gridDim.x; ++block) total += sums[block];
    for (int i = first; i < n; i += step) y[i] = x[i] - total / n;
}
