// Choosing a config, as runtime/lookup.py does, and launching it.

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
    Gpu gpu;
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

struct Option {
    int config;
    const char* source;
};

inline void add_nearest(const std::vector<int>& selectors, const Shelf& shelf, const Scope& s, Int cap, std::vector<Option>& options) {
    const auto size = [](Int value) { return double(std::max<Int>(value, 1)); };
    for (const int slot : selectors) {
        double least = HUGE_VAL, most = 0;
        for (const Entry& entry : shelf.entries)
            least = std::min(least, size(entry.least(slot))), most = std::max(most, size(entry.most(slot)));
        if (size(s.values[slot]) * range_slack < least || size(s.values[slot]) > most * range_slack) return;
    }
    std::vector<std::tuple<double, bool, bool, const Entry*>> ranked;
    for (const Entry& entry : shelf.entries) {
        double distance = 1;
        for (const int slot : selectors) {
            const double wanted = size(s.values[slot]), own = size(entry.closest(slot, s.values[slot]));
            distance *= own >= wanted ? own / wanted : (wanted / own) * (wanted / own);
        }
        bool differs = false;
        for (int slot = 0; slot < int(entry.problem.size()); ++slot) differs |= entry.closest(slot, s.values[slot]) != s.values[slot];
        ranked.emplace_back(distance, entry.sms != cap, differs, &entry);
    }
    std::sort(ranked.begin(), ranked.end());
    for (const auto& rank : ranked) {
        const Entry& entry = *std::get<const Entry*>(rank);
        bool exact = entry.sms == cap;
        for (const int slot : selectors) exact &= entry.closest(slot, s.values[slot]) == s.values[slot];
        options.push_back({entry.config, shelf.estimated ? "estimate" : s.gpu.name != shelf.gpu ? "borrowed" : exact ? "exact" : "neighbour"});
    }
}

inline std::vector<Option> options_for(const std::vector<int>& selectors, const Coverage& covered, const Scope& s, Int sms, Int cap) {
    std::vector<std::tuple<bool, bool, Int, std::string, const Shelf*>> shelves;
    for (const Shelf& shelf : covered.shelves)
        if (!shelf.estimated || s.gpu.name == shelf.gpu || std::strcmp(words[covered.target], shelf.gpu) == 0)
            shelves.emplace_back(shelf.estimated, s.gpu.name != shelf.gpu, std::abs(shelf.sms - sms), shelf.gpu, &shelf);
    std::sort(shelves.begin(), shelves.end());
    std::vector<Option> options;
    for (const auto& shelf : shelves) add_nearest(selectors, *std::get<const Shelf*>(shelf), s, cap, options);
    for (const int config : covered.fallbacks) options.push_back({config, "default"});
    return options;
}

inline Status find_coverage(const Kernel& kernel, const Scope& s, const Coverage*& found) {
    std::string built;
    bool has_target = false;
    for (const Coverage& covered : kernel.coverage) {
        if (built.find(words[covered.target]) == built.npos) built += std::string(" ") + words[covered.target];
        bool matches = covered.target == s.gpu.target;
        has_target |= matches;
        for (std::size_t i = 0; i < kernel.choices.size(); ++i) matches &= covered.choices[i] == s.values[kernel.choices[i]];
        if (matches) return found = &covered, Status{};
    }
    const std::string name = kernel.name;
    if (has_target) return failure(Code::not_in_bundle, name + ": add these compile-time choices with `kernelctl build --workload`");
    return failure(Code::wrong_gpu, name + " is built for" + built + ", and this GPU is " + s.gpu.architecture);
}

inline bool fits(const Config& config, const Plan& plan, Scope& s) {
    for (const Step& step : plan.steps) {
        const Image& image = images[config.images[step.launch]];
        s.require(step.threads() <= image.max_threads && step.shared + image.static_shared <= s.gpu.max_shared &&
                  (image.cluster[0] == 0 || image.cluster == step.cluster), "the launch does not fit the compiled kernel");
    }
    return !s.refusal;
}

inline Status load_plan(Context& context, const Config& config, Plan& plan) {
    for (Step& step : plan.steps) {
        KERNELCTL_TRY(context.load(config.images[step.launch]));
        const auto [module, function] = context.loaded[config.images[step.launch]];
        step.function = function;
        for (Step::Constant& constant : step.constants) {
            std::size_t room;
            KERNELCTL_CALL(cuModuleGetGlobal, &constant.address, &room, module, constant.symbol);
            if (constant.bytes > room) return failure(Code::invalid_argument, std::string("too much data for ") + constant.symbol);
        }
    }
    return {};
}

inline bool evaluate(const Config& config, Scope& s, Plan& plan) {
    s.params = config.params.data(), s.undefined = false, s.refusal = nullptr;
    plan = {};
    return config.plan(s, plan) && s.require(!plan.steps.empty(), "no launch's condition holds");
}

// Keeps the options that add in the order that this call would with a batch of `probe_batch`.
inline void hold_order(const Kernel& kernel, const Coverage& covered, Scope probe, Int sms, Int cap, std::vector<Option>& options) {
    std::vector<int> others = kernel.selectors;
    for (const int slot : kernel.batch) {
        probe.values[slot] = probe_batch;
        others.erase(std::remove(others.begin(), others.end(), slot), others.end());
    }
    for (const Option& anchor : options_for(others, covered, probe, sms, cap)) {
        const int order = kernel.configs[anchor.config].order;
        if (Plan plan; order < 0 || !evaluate(kernel.configs[anchor.config], probe, plan)) continue;
        const auto reorders = [&](const Option& option) { return kernel.configs[option.config].order != order; };
        options.erase(std::remove_if(options.begin(), options.end(), reorders), options.end());
        return options.push_back({anchor.config, "default"});
    }
    options.clear();
}

inline Status make_plan(const Kernel& kernel, std::vector<Int> values, Int sms, bool to_launch, Plan& plan) {
    const std::string prefix = std::string(kernel.name) + ": ";
    const std::lock_guard<std::mutex> guard(lock);
    Context* context;
    KERNELCTL_TRY(current_context(context));
    const Int cap = sms < context->gpu.sms ? sms : 0;
    Scope s;
    s.values = std::move(values), s.needs_pointers = to_launch, s.gpu = context->gpu.capped(cap);
    s.tensors.resize(kernel.tensors);
    if (s.require(sms >= 0, "sms must not be negative")) kernel.describe(s);
    if (s.refusal) return failure(Code::invalid_argument, prefix + s.refusal);
    if (!s.has_output) return {};

    const Coverage* covered = nullptr;
    KERNELCTL_TRY(find_coverage(kernel, s, covered));
    std::vector<Option> options = options_for(kernel.selectors, *covered, s, context->gpu.sms, cap);
    if (!kernel.batch.empty()) hold_order(kernel, *covered, s, context->gpu.sms, cap, options);
    for (const Option& option : options) {
        const Config& config = kernel.configs[option.config];
        if (!evaluate(config, s, plan) || !fits(config, plan, s)) continue;
        plan.selection = {config.variant, config.text, option.source, plan.selection.workspace_bytes};
        return to_launch ? load_plan(*context, config, plan) : Status{};
    }
    const char* none = kernel.batch.empty() ? "no variant builds for this GPU" : "no batch-invariant config can run this";
    return failure(Code::no_config, prefix + (s.refusal ? s.refusal : none));
}

inline Status enqueue(const Plan& plan, const void* const* tensors, int tensor_count, const double* scalars, CUstream stream,
                      const Options& options) {
    const CUdeviceptr workspace = CUdeviceptr(options.workspace);
    if (plan.selection.workspace_bytes) {
        if (!workspace || workspace % 256 || options.workspace_bytes < plan.selection.workspace_bytes)
            return failure(Code::workspace_too_small, "the workspace must have " + std::to_string(plan.selection.workspace_bytes) +
                                                      " bytes, aligned to 256");
        if (plan.reset_bytes && !options.workspace_is_clean) KERNELCTL_CALL(cuMemsetD8Async, workspace, 0, plan.reset_bytes, stream);
        for (const Plan::Region& region : plan.regions)
            if (region.kind == Kind::zeroed && region.size) KERNELCTL_CALL(cuMemsetD8Async, workspace + region.offset, 0, region.size, stream);
    }
    // Buffers are the tensors, and then the regions of the workspace.
    const auto address_of = [&](int buffer) -> CUdeviceptr {
        if (buffer < tensor_count) return CUdeviceptr(tensors[buffer]);
        const Plan::Region& region = plan.regions[buffer - tensor_count];
        return region.size ? workspace + region.offset : 0;
    };
    for (const Step& step : plan.steps) {
        for (const Step::Constant& constant : step.constants)
            KERNELCTL_CALL(cuMemcpyDtoDAsync, constant.address, CUdeviceptr(tensors[constant.tensor]), constant.bytes, stream);
        alignas(128) unsigned char bytes[max_argument_bytes];
        std::copy(step.fixed.begin(), step.fixed.end(), bytes);
        for (const auto [offset, buffer] : step.pointers) {
            const CUdeviceptr address = address_of(buffer);
            std::memcpy(bytes + offset, &address, sizeof address);
        }
        for (const auto [offset, index, is_double] : step.scalars) {
            const float narrow = float(scalars[index]);
            is_double ? std::memcpy(bytes + offset, scalars + index, 8) : std::memcpy(bytes + offset, &narrow, 4);
        }
        for (const MapPatch& map : step.maps) {
            static const cuuint32_t ones[5] = {1, 1, 1, 1, 1};
            CUtensorMap encoded;
            KERNELCTL_CALL(cuTensorMapEncodeTiled, &encoded, map.type, map.rank, reinterpret_cast<void*>(address_of(map.buffer)), map.extents,
                           map.strides, map.box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, map.swizzle,
                           map.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
            std::memcpy(bytes + map.offset, &encoded, sizeof encoded);
        }
        void* arguments[max_arguments];
        for (std::size_t i = 0; i + 1 < step.starts.size(); ++i) arguments[i] = bytes + step.starts[i];

        CUlaunchAttribute attributes[2] = {};
        unsigned count = 0;
        if (step.cluster_size() > 1) {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[count++].value.clusterDim = {unsigned(step.cluster[0]), unsigned(step.cluster[1]), unsigned(step.cluster[2])};
        }
        if (step.pdl && options.pdl) {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[count++].value.programmaticStreamSerializationAllowed = 1;
        }
        const CUlaunchConfig config{unsigned(step.grid[0]),  unsigned(step.grid[1]),  unsigned(step.grid[2]),
                                    unsigned(step.block[0]), unsigned(step.block[1]), unsigned(step.block[2]),
                                    unsigned(step.shared),   stream,                  attributes,              count};
        KERNELCTL_CALL(cuLaunchKernelEx, &config, step.function, arguments, nullptr);
    }
    return {};
}

// The largest power of two, up to 256, that divides an address; 0 for null.
inline Int alignment(const void* pointer) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(pointer);
    return Int(std::min<std::uintptr_t>(address & (0 - address), 256));
}

// The number that expressions know a compile-time choice by; -1 for a value outside its enum.
template <class Enum>
Int word_of(Enum choice, std::initializer_list<Int> numbers) {
    return std::size_t(choice) < numbers.size() ? numbers.begin()[std::size_t(choice)] : -1;
}

template <std::size_t N>
struct Key {
    unsigned long long context;
    Int sms;
    std::array<Int, N> values;

    bool operator==(const Key& other) const { return context == other.context && sms == other.sms && values == other.values; }
    std::size_t operator()(const Key& key) const {
        std::uint64_t hash = key.context * 31 + key.sms;
        for (const Int value : key.values) hash = (hash ^ hash >> 29 ^ std::uint64_t(value)) * 0x9e3779b97f4a7c15;
        return std::size_t(hash);
    }
};

// Each thread remembers its own plans, so a call with a shape that it has seen takes no lock.
template <const Kernel& (*KERNEL)(), std::size_t N>
Status launch(const std::array<Int, N>& values, std::initializer_list<const void*> tensors, std::initializer_list<double> scalars,
              CUstream stream, const Options& options) try {
    thread_local std::unordered_map<Key<N>, Plan, Key<N>> plans;
    Key<N> key{0, options.sms, values};
    KERNELCTL_CALL(cuCtxGetId, nullptr, &key.context);
    auto found = plans.find(key);
    if (found == plans.end()) {
        Plan plan;
        KERNELCTL_TRY(make_plan(KERNEL(), {values.begin(), values.end()}, options.sms, true, plan));
        if (plans.size() >= 16384) plans.clear();
        found = plans.emplace(key, std::move(plan)).first;
    }
    return enqueue(found->second, tensors.begin(), int(tensors.size()), scalars.begin(), stream, options);
} catch (const std::bad_alloc&) {
    return {Code::out_of_host_memory, "out of host memory"};
}

template <const Kernel& (*KERNEL)(), std::size_t N>
Status select(const std::array<Int, N>& values, const Options& options, Selection& selection) try {
    Plan plan;
    KERNELCTL_TRY(make_plan(KERNEL(), {values.begin(), values.end()}, options.sms, false, plan));
    selection = plan.selection;
    return {};
} catch (const std::bad_alloc&) {
    return {Code::out_of_host_memory, "out of host memory"};
}

inline Status load_all() try {
    const std::lock_guard<std::mutex> guard(lock);
    Context* context;
    KERNELCTL_TRY(current_context(context));
    for (std::size_t index = 0; index < std::size(images); ++index)
        if (images[index].target == context->gpu.target) KERNELCTL_TRY(context->load(int(index)));
    if (!context->loaded.empty()) return {};
    return failure(Code::wrong_gpu, std::string("the bundle is built for ") + built_for + ", and this GPU is " + context->gpu.architecture);
} catch (const std::bad_alloc&) {
    return {Code::out_of_host_memory, "out of host memory"};
}

#undef KERNELCTL_CALL
#undef KERNELCTL_TRY
