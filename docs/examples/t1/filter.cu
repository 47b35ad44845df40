// A FIR filter along each row of an image, written for Kernel Tuner: its tunables arrive as macros.
#ifndef kernel_tuner
#define block_size_x 64
#define block_size_y 4
#define tile_size_x 1
#define use_shared 0
constexpr int loop_unroll_factor_taps = 1;
#endif

constexpr int TAPS = 17;
__constant__ float weights[TAPS];

// Each row of `input` is TAPS - 1 longer than those of `output`.
__global__ void filter_rows(float* output, const float* input, const float* unused, int width, int height, float gain) {
    constexpr int SPAN = block_size_x * tile_size_x;
    const int first = blockIdx.x * SPAN, y = blockIdx.y * block_size_y + threadIdx.y;
    const float* window = input + (long long)y * (width + TAPS - 1) + first;
#if use_shared
    __shared__ float staged[block_size_y][SPAN + TAPS - 1];
    for (int i = threadIdx.x; y < height && i < min(SPAN, width - first) + TAPS - 1; i += block_size_x)
        staged[threadIdx.y][i] = window[i];
    __syncthreads();
    window = staged[threadIdx.y];
#endif
    for (int tile = 0; tile < tile_size_x; ++tile) {
        const int x = tile * block_size_x + threadIdx.x;
        if (first + x >= width || y >= height) return;
        float sum = 0;
#pragma unroll loop_unroll_factor_taps
        for (int tap = 0; tap < TAPS; ++tap) sum += window[x + tap] * weights[tap];
        output[(long long)y * width + first + x] = gain * sum;
    }
}
