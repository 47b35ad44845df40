// This program measures the host's microseconds per call of a bundle's GEMM, and of a hand-written launch of the same
// cubin that encodes the same tensor maps. It needs a GPU.
//
//     kernelctl build gemm --target sm90 --out out/bundle
//     g++ -O2 -std=c++17 -Iout/bundle -I$CUDA/include tests/benchmarks/dispatch_time.cpp -lcuda -o out/dispatch_time
#define KERNELCTL_IMPLEMENTATION
#include <chrono>
#include <cstdio>
#include <string_view>

#include "kernelctl.h"

constexpr int SETS = 64, ROUNDS = 400, MAPS = 5, M = 16, N = 256, K = 256;

static void check(bool ok) {
    if (!ok) std::fputs("a call failed\n", stderr), std::exit(1);
}

int main() {
    CUcontext context;
    CUstream stream;
    CUdeviceptr memory;
    check(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    check(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) && !cuMemAlloc(&memory, SETS << 20));
    const auto buffer = [&](int set, int which) { return reinterpret_cast<void*>(memory + (set << 20) + (which << 18)); };
    const auto dispatched = [&](int set) {
        kernelctl::gemm_args args;
        args.m = M, args.n = N, args.k = K, args.a = buffer(set, 0), args.b = buffer(set, 1), args.d = buffer(set, 2);
        check(kernelctl::gemm(args, stream).ok());
    };

    // The hand-written launch takes its constants from the plan, once.
    namespace detail = kernelctl::detail;
    constexpr auto unset = kernelctl::unset;
    detail::Plan plan;
    const auto id_of = [](std::string_view word) {
        return std::find(std::begin(detail::strings), std::end(detail::strings), word) - std::begin(detail::strings);
    };
    const detail::Int BF16 = id_of("bf16"), NT = id_of("nt");
    const std::vector<detail::Int> values{1, M, N, K, BF16, NT, 256, unset, unset, unset, 256, unset, unset, unset, 256, unset, unset, unset};
    check(detail::make_plan(detail::k_gemm::kernel, values, 0, stream, detail::Purpose::launch_without_workspace, plan).ok());
    const detail::PlannedLaunch& step = plan.launches[0];
    check(step.maps.size() == MAPS);
    const auto by_hand = [&](int set) {
        const cuuint32_t ones[] = {1, 1, 1};
        CUtensorMap maps[MAPS];  // of A, B and D, and then of A's and B's last rows
        for (int i = 0; i < MAPS; ++i) {
            const detail::TensorMapArg& map = step.maps[i];
            check(!cuTensorMapEncodeTiled(&maps[i], map.type, map.rank, buffer(set, i % 3), map.extents, map.strides, map.box, ones,
                                          CU_TENSOR_MAP_INTERLEAVE_NONE, map.swizzle, map.promotion,
                                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
        }
        int batch = 1, m = M, n = N, k = K, splits_and_lead[] = {int(step.cluster[0]), 2};
        bool across_m = true;
        void* arguments[] = {&maps[0], &maps[1], &maps[2], &maps[3], &maps[4], &batch, &m, &n, &k, splits_and_lead, &across_m};
        CUlaunchAttribute attributes[2] = {};
        attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[0].value.programmaticStreamSerializationAllowed = 1;
        attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, attributes[1].value.clusterDim = {unsigned(step.cluster[0]), 1, 1};
        const CUlaunchConfig config{unsigned(step.grid[0]), 1, 1, unsigned(step.block[0]), 1, 1, unsigned(step.shared),
                                    stream, attributes, step.cluster_size() > 1 ? 2u : 1u};
        check(!cuLaunchKernelEx(&config, step.function, arguments, nullptr));
    };

    std::vector<double> samples[2];
    for (int round = 0; round < 2 * ROUNDS; ++round) {
        check(!cuStreamSynchronize(stream));
        const auto start = std::chrono::steady_clock::now();
        for (int set = 0; set < SETS; ++set) round % 2 ? by_hand(set) : dispatched(set);
        samples[round % 2].push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / SETS);
    }
    for (std::vector<double>& times : samples) std::sort(times.begin(), times.end());
    std::printf("{\"dispatched\": %.2f, \"by_hand\": %.2f}\n", samples[0][ROUNDS / 2], samples[1][ROUNDS / 2]);
}
