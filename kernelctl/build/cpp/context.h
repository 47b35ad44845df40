// The CUDA contexts that have been seen: each one's GPU, and the cubins that are loaded into it.
// The two macros last until the end of dispatch.h.

inline Status failure(Code code, const std::string& message, CUresult result = CUDA_SUCCESS) {
    thread_local std::string kept;
    kept = message;
    return {code, kept.c_str(), result};
}

#define KERNELCTL_CALL(function, ...) \
    if (const CUresult result = function(__VA_ARGS__); result != CUDA_SUCCESS) return Status{Code::driver, #function, result}
#define KERNELCTL_TRY(expression) \
    if (const Status status = expression; !status.ok()) return status

// As gpu_name() in spec/target.py.
inline std::string gpu_name(const std::string& card, Int sms) {
    std::string name, word;
    for (const char c : card + " ") {
        if ((c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z')) {
            word += char(c | 32);
            continue;
        }
        if (!word.empty() && word != "nvidia" && word != "geforce" && word != "tesla") name += word + "-";
        word.clear();
    }
    return name + std::to_string(sms) + "sm";
}

// One CUDA context. All of it is guarded by `lock`.
struct Context {
    GpuModel gpu;
    std::map<int, std::pair<CUmodule, CUfunction>> loaded;

    Status describe() {
        CUdevice device;
        char card[256] = {};
        int major, minor, sms, shared;
        KERNELCTL_CALL(cuCtxGetDevice, &device);
        KERNELCTL_CALL(cuDeviceGetName, card, sizeof card - 1, device);
        KERNELCTL_CALL(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
        KERNELCTL_CALL(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
        KERNELCTL_CALL(cuDeviceGetAttribute, &sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
        KERNELCTL_CALL(cuDeviceGetAttribute, &shared, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
        gpu.architecture = "sm" + std::to_string(major) + std::to_string(minor);
        gpu.sms = gpu.clusters[0] = sms, gpu.max_shared = shared;
        for (const Capability& known : capabilities)
            if (known.major == major && known.minor == minor) gpu.target = known.target;
        if (major >= 9) KERNELCTL_TRY(count_clusters());
        gpu.name = gpu_name(card, sms);
        return {};
    }

    Status count_clusters() {
        CUmodule module;
        CUfunction empty;
        KERNELCTL_CALL(cuModuleLoadData, &module, empty_kernel);
        KERNELCTL_CALL(cuModuleGetFunction, &empty, module, "empty");
        KERNELCTL_CALL(cuFuncSetAttribute, empty, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, int(gpu.max_shared));
        for (unsigned size = 2; size <= 8; ++size) {
            CUlaunchAttribute cluster{};
            cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim = {size, 1, 1};
            const CUlaunchConfig config{size, 1, 1, 32, 1, 1, unsigned(gpu.max_shared), nullptr, &cluster, 1};
            int count;
            KERNELCTL_CALL(cuOccupancyMaxActiveClusters, &count, empty, &config);
            gpu.clusters[size - 1] = count;
        }
        return {};
    }

    Status load(int index) {
        if (loaded.count(index)) return {};
        const Image& image = images[index];
        CUmodule module;
        CUfunction function;
        KERNELCTL_CALL(cuModuleLoadData, &module, image.cubin);
        KERNELCTL_CALL(cuModuleGetFunction, &function, module, image.symbol);
        KERNELCTL_CALL(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                       int(gpu.max_shared - image.static_shared));
        loaded[index] = {module, function};
        return {};
    }
};

static std::mutex lock;

// Contexts go by id, which unlike a handle is never used again.
inline Status current_context(Context*& context) {
    static auto& contexts = *new std::map<unsigned long long, Context>;  // never destroyed: other threads may outlive main
    unsigned long long id;
    KERNELCTL_CALL(cuCtxGetId, nullptr, &id);
    context = &contexts[id];
    return context->gpu.name.empty() ? context->describe() : Status{};
}
