// Multiplies two bf16 matrices with a bundle's GEMM, and checks every element.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "kernelctl.h"

using Matrix = std::vector<std::uint16_t>;

static void check(CUresult result) {
    if (result != CUDA_SUCCESS) std::fprintf(stderr, "CUDA error %d\n", result), std::exit(1);
}

static void check(kernels::Status status) {
    if (!status.ok()) std::fprintf(stderr, "%s (CUDA error %d)\n", status.message, status.result), std::exit(1);
}

static float from_bf16(std::uint16_t bits) {
    const std::uint32_t wide = std::uint32_t(bits) << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
}

// Of -1, 0 and 1, so that the products are small integers, which bf16 holds exactly.
static Matrix random_matrix(std::size_t elements) {
    static std::mt19937 random;
    const std::uint16_t values[] = {0xBF80, 0, 0, 0, 0, 0x3F80};
    Matrix matrix(elements);
    for (std::uint16_t& element : matrix) element = values[random() % 6];
    return matrix;
}

static void* to_device(const void* data, std::size_t bytes) {
    CUdeviceptr address;
    check(cuMemAlloc(&address, bytes));
    if (data) check(cuMemcpyHtoD(address, data, bytes));
    return reinterpret_cast<void*>(address);
}

int main() {
    CUcontext context;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));

    const std::int64_t m = 16, n = 4096, k = 4096;
    const Matrix a = random_matrix(m * k), b = random_matrix(n * k);
    kernels::gemm_args args;
    args.m = m, args.n = n, args.k = k;
    args.a = to_device(a.data(), 2 * a.size());
    args.b = to_device(b.data(), 2 * b.size());
    args.d = to_device(nullptr, 2 * m * n);

    kernels::Options options;
    check(kernels::gemm_workspace_size(args, options.workspace_bytes));
    if (options.workspace_bytes) options.workspace = to_device(nullptr, options.workspace_bytes);
    check(kernels::gemm(args, nullptr, options));

    Matrix d(m * n);
    check(cuMemcpyDtoH(d.data(), CUdeviceptr(args.d), 2 * d.size()));
    int wrong = 0;
    for (std::int64_t i = 0; i < m * n; ++i) {
        float sum = 0;
        for (std::int64_t j = 0; j < k; ++j) sum += from_bf16(a[i / n * k + j]) * from_bf16(b[i % n * k + j]);
        wrong += from_bf16(d[i]) != sum;
    }
    kernels::Selection chosen;
    check(kernels::gemm_select(args, chosen));
    std::printf("%s %s (%s): %d wrong elements\n", chosen.variant, chosen.config, chosen.source, wrong);
    return wrong != 0;
}
