// Calls the split-K kernel of a bundle, and checks every element.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#define KERNELCTL_IMPLEMENTATION
#include "kernelctl.h"

static void check(CUresult result) {
    if (result != CUDA_SUCCESS) std::fprintf(stderr, "CUDA error %d\n", result), std::exit(1);
}

static void check(kernelctl::Status status) {
    if (!status.ok()) std::fprintf(stderr, "%s\n", status.message), std::exit(1);
}

static float* allocate(std::size_t bytes) {
    CUdeviceptr address;
    check(cuMemAlloc(&address, bytes));
    return reinterpret_cast<float*>(address);
}

// Fills a matrix with small integers, so that the sums are exact, and returns its copy on the device.
static float* fill(std::vector<float>& matrix) {
    static std::mt19937 random;
    for (float& element : matrix) element = int(random() % 5) - 2;
    float* copy = allocate(4 * matrix.size());
    check(cuMemcpyHtoD(CUdeviceptr(copy), matrix.data(), 4 * matrix.size()));
    return copy;
}

int main() {
    CUcontext context;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));

    const std::int64_t m = 64, n = 64, k = 16384;
    std::vector<float> a(m * k), b(n * k), c(m * n);
    kernelctl::split_k_args args;
    args.m = m, args.n = n, args.k = k, args.alpha = 0.5;
    args.a = fill(a), args.b = fill(b), args.c = allocate(4 * c.size());

    kernelctl::Options options;
    check(kernelctl::split_k_workspace_size(args, options.workspace_bytes));
    options.workspace = allocate(options.workspace_bytes);
    check(kernelctl::split_k(args, nullptr, options));
    check(cuMemcpyDtoH(c.data(), CUdeviceptr(args.c), 4 * c.size()));

    int wrong = 0;
    for (std::int64_t i = 0; i < m * n; ++i) {
        float sum = 0;
        for (std::int64_t j = 0; j < k; ++j) sum += a[i / n * k + j] * b[i % n * k + j];
        wrong += c[i] != 0.5f * sum;
    }
    kernelctl::Selection chosen;
    check(kernelctl::split_k_select(args, chosen));
    std::printf("%s (%s): %d wrong elements\n", chosen.config, chosen.source, wrong);
    return wrong != 0;
}
