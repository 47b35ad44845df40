// What the header remembers of each CUDA context: its GPU, and the cubins that are loaded into it.
// The two macros last until the end of dispatch.h.

// Returns a failed Status. Its message lasts until this thread's next failure.
inline Status failure(Code code, const std::string& message, CUresult result = CUDA_SUCCESS) {
    thread_local std::string kept;
    kept = message;
    return {code, kept.c_str(), result};
}

#define KERNELCTL_CALL(function, ...) \
    if (const CUresult result = function(__VA_ARGS__); result != CUDA_SUCCESS) return Status{Code::driver, #function, result}
#define KERNELCTL_TRY(expression) \
    if (const Status status = expression; !status.ok()) return status

// Returns the name that tables know a GPU model by, as gpu_name() in kernelctl.spec.target does.
inline std::string gpu_name(const std::string& device_name, Int sms) {
    std::string name, word;
    for (const char c : device_name + " ") {
        if ((c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z')) {
            word += char(c | 32);
            continue;
        }
        if (!word.empty() && word != "nvidia" && word != "geforce" && word != "tesla") name += word + "-";
        word.clear();
    }
    return name + std::to_string(sms) + "sm";
}

// A green context and its number of SMs. Both are zero for a stream that may use the whole GPU.
using GreenContext = std::pair<const void*, Int>;

inline Status green_context_of([[maybe_unused]] CUstream stream, GreenContext& green) {
    green = {};
#if CUDA_VERSION >= 12040  // which introduced green contexts
    CUgreenCtx handle;
    KERNELCTL_CALL(cuStreamGetGreenCtx, stream, &handle);
    if (!handle) return {};
    CUdevResource share{};
    KERNELCTL_CALL(cuGreenCtxGetDevResource, handle, &share, CU_DEV_RESOURCE_TYPE_SM);
    green = {handle, share.sm.smCount};
#endif
    return {};
}

// Lets this thread load modules while a graph is being captured, for as long as it lives.
class RelaxedCapture {
public:
    RelaxedCapture() { cuThreadExchangeStreamCaptureMode(&mode_); }
    ~RelaxedCapture() { cuThreadExchangeStreamCaptureMode(&mode_); }

private:
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// A loaded cubin and its kernel.
struct Module {
    CUmodule handle = nullptr;
    CUfunction function = nullptr;
};

inline Status load_module(const char* image, const char* symbol, Int dynamic_shared, Module& loaded) {
    const RelaxedCapture relaxed;
    Module fresh;
    KERNELCTL_CALL(cuModuleLoadData, &fresh.handle, image);
    KERNELCTL_CALL(cuModuleGetFunction, &fresh.function, fresh.handle, symbol);
    KERNELCTL_CALL(cuFuncSetAttribute, fresh.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, int(dynamic_shared));
    loaded = fresh;
    return {};
}

// One CUDA context. All of it is guarded by `contexts_mutex`.
struct Context {
    GpuModel gpu;
    std::map<GreenContext, GpuModel> green_gpus;  // `gpu`, with the clusters that fit each green context
    std::map<int, Module> loaded;                 // by index into `images`
    std::map<int, std::vector<Module>> spares;    // modules whose constant memory no stream or graph has claimed
    Module empty;                                 // a kernel that does nothing, for counting clusters

    // Fills in `gpu`.
    Status describe() {
        CUdevice device;
        char device_name[256] = {};
        int major, minor, sms, shared;
        KERNELCTL_CALL(cuCtxGetDevice, &device);
        KERNELCTL_CALL(cuDeviceGetName, device_name, sizeof device_name - 1, device);
        KERNELCTL_CALL(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
        KERNELCTL_CALL(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
        KERNELCTL_CALL(cuDeviceGetAttribute, &sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
        KERNELCTL_CALL(cuDeviceGetAttribute, &shared, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
        gpu.architecture = "sm" + std::to_string(major) + std::to_string(minor);
        gpu.sms = gpu.clusters[0] = sms, gpu.max_shared = shared;
        for (const Capability& known : capabilities)
            if (known.major == major && known.minor == minor) gpu.target = known.target, gpu.also_runs = known.also_runs;
        if (major >= 9) KERNELCTL_TRY(load_module(empty_kernel, "empty", shared, empty));
        KERNELCTL_TRY(count_clusters(nullptr, gpu));
        gpu.name = gpu_name(device_name, sms);
        return {};
    }

    // Asks the driver how many clusters of each size fit at once on a stream's SMs, at one block per SM.
    Status count_clusters(CUstream stream, GpuModel& model) const {
        for (unsigned size = 2; empty.function && size <= 8; ++size) {
            CUlaunchAttribute cluster{};
            cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim = {size, 1, 1};
            const CUlaunchConfig config{size, 1, 1, 32, 1, 1, unsigned(gpu.max_shared), stream, &cluster, 1};
            int count = 0;
            const CUresult result = cuOccupancyMaxActiveClusters(&count, empty.function, &config);
            if (result != CUDA_SUCCESS && result != CUDA_ERROR_INVALID_CLUSTER_SIZE)  // which a small green context may say
                return {Code::driver, "cuOccupancyMaxActiveClusters", result};
            model.clusters[size - 1] = count;
        }
        return {};
    }

    // Gives the GPU as a stream of this green context sees it, before any cap on its SMs.
    Status gpu_for(CUstream stream, GreenContext green, GpuModel& model) {
        const auto known = green_gpus.find(green);
        model = known == green_gpus.end() ? gpu : known->second;
        if (!green.first || known != green_gpus.end()) return {};
        KERNELCTL_TRY(count_clusters(stream, model));
        green_gpus[green] = model;
        return {};
    }

    // Loads a cubin, unless it is loaded already.
    Status load(int index) {
        if (loaded.count(index)) return {};
        Module first;
        KERNELCTL_TRY(claim_copy(index, first));
        loaded[index] = first;
        spares[index].push_back(first);
        return {};
    }

    // Gives a module of the cubin whose constant memory nobody else writes.
    Status claim_copy(int index, Module& copy) {
        const Image& image = images[index];
        std::vector<Module>& unclaimed = spares[index];
        if (unclaimed.empty()) return load_module(image.cubin, image.symbol, gpu.max_shared - image.static_shared, copy);
        copy = unclaimed.back();
        unclaimed.pop_back();
        return {};
    }
};

static std::mutex contexts_mutex;

// Finds the calling thread's context. Contexts go by id, which unlike a handle is never used again.
inline Status current_context(Context*& context) {
    static auto& contexts = *new std::map<unsigned long long, Context>;  // never destroyed: other threads may outlive main
    unsigned long long id;
    KERNELCTL_CALL(cuCtxGetId, nullptr, &id);
    context = &contexts[id];
    return context->gpu.name.empty() ? context->describe() : Status{};
}
