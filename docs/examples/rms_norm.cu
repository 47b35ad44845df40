#include <cuda_bf16.h>
#include <cub/block/block_reduce.cuh>

// One block normalises one row.
template <int BLOCK>
__global__ void rms_norm(nv_bfloat16* y, const nv_bfloat16* x, const nv_bfloat16* w, int n) {
    x += size_t(blockIdx.x) * n, y += size_t(blockIdx.x) * n;
    float sum = 0;
    for (int i = threadIdx.x; i < n; i += BLOCK) sum += float(x[i]) * float(x[i]);
    __shared__ float scale;
    sum = cub::BlockReduce<float, BLOCK>().Sum(sum);
    if (threadIdx.x == 0) scale = rsqrtf(sum / n + 1e-6f);
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += BLOCK) y[i] = float(x[i]) * scale * float(w[i]);
}
