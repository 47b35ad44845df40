// What the generated functions call: the plan of the first config that is legal, remembered and launched.

inline Status load_plan(Context& context, const Config& config, Plan& plan) {
    for (PlannedLaunch& launch : plan.launches) {
        KERNELCTL_TRY(context.load(config.images[launch.index]));
        const auto [module, function] = context.loaded[config.images[launch.index]];
        launch.function = function;
        for (PlannedLaunch::Constant& constant : launch.constants) {
            std::size_t room;
            KERNELCTL_CALL(cuModuleGetGlobal, &constant.address, &room, module, constant.symbol);
            if (constant.bytes > room) return failure(Code::invalid_argument, std::string("too much data for ") + constant.symbol);
        }
    }
    return {};
}

// Returns whether the plan's launches are within the limits of the config's cubins.
inline bool fits(const Config& config, const Plan& plan, Scope& s) {
    for (const PlannedLaunch& launch : plan.launches) {
        const Image& image = images[config.images[launch.index]];
        s.require(launch.threads() <= image.max_threads && launch.shared + image.static_shared <= s.gpu.max_shared &&
                  (image.cluster[0] == 0 || image.cluster == launch.cluster), "the launch does not fit the compiled kernel");
    }
    return !s.refusal;
}

inline Status make_plan(const Kernel& kernel, std::vector<Int> values, Int sms, bool to_launch, Plan& plan) {
    const std::string prefix = std::string(kernel.name) + ": ";
    const std::lock_guard<std::mutex> guard(lock);
    Context* context;
    KERNELCTL_TRY(current_context(context));
    const Int cap = sms < context->gpu.sms ? sms : 0;
    Scope s;
    s.values = std::move(values), s.needs_pointers = to_launch, s.gpu = context->gpu.capped(cap);
    s.tensors.resize(kernel.tensor_count);
    if (s.require(sms >= 0, "sms must not be negative")) kernel.describe(s);
    if (s.refusal) return failure(Code::invalid_argument, prefix + s.refusal);
    if (!s.has_output) return {};

    const TargetConfigs* built = nullptr;
    KERNELCTL_TRY(find_target_configs(kernel, s, built));
    const Query query{kernel, *built, s, {kernel.size_slots.begin(), kernel.size_slots.end()}, context->gpu.sms, cap};
    for (const Candidate& candidate : look_up(query)) {
        const Config& config = kernel.configs[candidate.config];
        if (!evaluate(config, s, plan) || !fits(config, plan, s)) continue;
        plan.selection = {config.variant, config.text, candidate.source, plan.selection.workspace_bytes};
        return to_launch ? load_plan(*context, config, plan) : Status{};
    }
    const char* none = kernel.batch_slots.size == 0 ? "no variant builds for this GPU" : "no batch-invariant config can run this";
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
            if (region.kind == WorkspaceKind::zeroed && region.size) KERNELCTL_CALL(cuMemsetD8Async, workspace + region.offset, 0, region.size, stream);
    }
    // Buffers are the tensors, and then the regions of the workspace.
    const auto address_of = [&](int buffer) -> CUdeviceptr {
        if (buffer < tensor_count) return CUdeviceptr(tensors[buffer]);
        const Plan::Region& region = plan.regions[buffer - tensor_count];
        return region.size ? workspace + region.offset : 0;
    };
    for (const PlannedLaunch& launch : plan.launches) {
        for (const PlannedLaunch::Constant& constant : launch.constants)
            KERNELCTL_CALL(cuMemcpyDtoDAsync, constant.address, CUdeviceptr(tensors[constant.tensor]), constant.bytes, stream);
        alignas(128) unsigned char bytes[max_argument_bytes];
        std::copy(launch.fixed.begin(), launch.fixed.end(), bytes);
        for (const auto [offset, buffer] : launch.pointers) {
            const CUdeviceptr address = address_of(buffer);
            std::memcpy(bytes + offset, &address, sizeof address);
        }
        for (const auto [offset, index, is_double] : launch.scalars) {
            const float narrow = float(scalars[index]);
            is_double ? std::memcpy(bytes + offset, scalars + index, 8) : std::memcpy(bytes + offset, &narrow, 4);
        }
        for (const TensorMapArg& map : launch.maps) {
            static const cuuint32_t ones[5] = {1, 1, 1, 1, 1};
            CUtensorMap encoded;
            KERNELCTL_CALL(cuTensorMapEncodeTiled, &encoded, map.type, map.rank, reinterpret_cast<void*>(address_of(map.buffer)), map.extents,
                           map.strides, map.box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, map.swizzle,
                           map.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
            std::memcpy(bytes + map.offset, &encoded, sizeof encoded);
        }
        void* arguments[max_arguments];
        for (std::size_t i = 0; i + 1 < launch.starts.size(); ++i) arguments[i] = bytes + launch.starts[i];

        CUlaunchAttribute attributes[2] = {};
        unsigned count = 0;
        if (launch.cluster_size() > 1) {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[count++].value.clusterDim = {unsigned(launch.cluster[0]), unsigned(launch.cluster[1]), unsigned(launch.cluster[2])};
        }
        if (launch.pdl && options.pdl) {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[count++].value.programmaticStreamSerializationAllowed = 1;
        }
        const CUlaunchConfig config{unsigned(launch.grid[0]),  unsigned(launch.grid[1]),  unsigned(launch.grid[2]),
                                    unsigned(launch.block[0]), unsigned(launch.block[1]), unsigned(launch.block[2]),
                                    unsigned(launch.shared),   stream,                  attributes,              count};
        KERNELCTL_CALL(cuLaunchKernelEx, &config, launch.function, arguments, nullptr);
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
Int string_id(Enum choice, std::initializer_list<Int> numbers) {
    return std::size_t(choice) < numbers.size() ? numbers.begin()[std::size_t(choice)] : -1;
}

template <std::size_t Count>
struct PlanKey {
    unsigned long long context;
    Int sms;
    std::array<Int, Count> values;

    bool operator==(const PlanKey& other) const { return context == other.context && sms == other.sms && values == other.values; }
    std::size_t operator()(const PlanKey& key) const {
        std::uint64_t hash = key.context * 31 + key.sms;
        for (const Int value : key.values) hash = (hash ^ hash >> 29 ^ std::uint64_t(value)) * 0x9e3779b97f4a7c15;
        return std::size_t(hash);
    }
};

// Each thread remembers its own plans, so a call with a shape that it has seen takes no lock.
template <const Kernel& kernel, std::size_t Count>
Status launch(const std::array<Int, Count>& values, std::initializer_list<const void*> tensors, std::initializer_list<double> scalars,
              CUstream stream, const Options& options) try {
    thread_local std::unordered_map<PlanKey<Count>, Plan, PlanKey<Count>> plans;
    PlanKey<Count> key{0, options.sms, values};
    KERNELCTL_CALL(cuCtxGetId, nullptr, &key.context);
    auto found = plans.find(key);
    if (found == plans.end()) {
        Plan plan;
        KERNELCTL_TRY(make_plan(kernel, {values.begin(), values.end()}, options.sms, true, plan));
        if (plans.size() >= 16384) plans.clear();
        found = plans.emplace(key, std::move(plan)).first;
    }
    return enqueue(found->second, tensors.begin(), int(tensors.size()), scalars.begin(), stream, options);
} catch (const std::bad_alloc&) {
    return {Code::out_of_host_memory, "out of host memory"};
}

template <std::size_t Count>
Status select(const Kernel& kernel, const std::array<Int, Count>& values, const Options& options, Selection& selection) try {
    Plan plan;
    KERNELCTL_TRY(make_plan(kernel, {values.begin(), values.end()}, options.sms, false, plan));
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
