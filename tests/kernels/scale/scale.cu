__constant__ float factor[1];

extern "C" __global__ void scale_by_constant(float* y, const float* x, int n) {
    int i = blockIdx.x * 128 + threadIdx.x;
    if (i < n) y[i] = x[i] * factor[0];
}
