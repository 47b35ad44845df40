// The generated functions call these, which plan the first legal config, remember that plan and enqueue it.

// Loads the cubins that a plan launches.
inline Status load_plan(Context& context, const Config& config, Plan& plan) {
    plan.context = &context;
    for (PlannedLaunch& launch : plan.launches) {
        launch.image = config.images[launch.index];
        KERNELCTL_TRY(context.load(launch.image));
        launch.function = context.loaded[launch.image].function;
        plan.has_constants |= !launch.constants.empty();
    }
    return {};
}

// Returns whether the plan's launches are within the limits of the config's cubins.
inline bool fits(const Config& config, const Plan& plan, Scope& s) {
    for (const PlannedLaunch& launch : plan.launches) {
        const Image& image = images[config.images[launch.index]];
        s.require(launch.threads() <= image.max_threads && launch.shared + image.static_shared <= s.gpu.max_shared &&
                  (image.cluster[0] == 0 || image.cluster == launch.cluster), "the launch does not fit the compiled kernel");
        if (!launch.cooperative) continue;
        const Int resident = s.gpu.sms * image.blocks_per_sm(launch.threads(), launch.shared);
        s.require(launch.cluster_size() == 1, "a cooperative launch cannot have clusters");
        s.require(launch.grid[0] * launch.grid[1] <= resident / launch.grid[2], "a cooperative grid has more blocks than fit at once");
    }
    return !s.refusal;
}

enum class Purpose { query, launch, launch_without_workspace };

// Plans a call for the SMs that its stream may use. For a launch, it also checks pointers and loads cubins.
inline Status make_plan(const Kernel& kernel, std::vector<Int> values, Int sms, CUstream stream, Purpose purpose, Plan& plan) {
    const bool to_launch = purpose != Purpose::query;
    const std::string prefix = std::string(kernel.name) + ": ";
    const std::lock_guard<std::mutex> guard(contexts_mutex);
    Context* context;
    GreenContext green;
    Scope s;
    KERNELCTL_TRY(current_context(context));
    KERNELCTL_TRY(green_context_of(stream, green));
    KERNELCTL_TRY(context->gpu_for(stream, green, s.gpu));
    s.gpu.target = target_to_run(kernel, s.gpu);
    if (green.first && (sms == 0 || sms > green.second)) sms = green.second;
    const Int cap = sms < context->gpu.sms ? sms : 0;
    s.values = std::move(values), s.needs_pointers = to_launch, s.gpu = s.gpu.capped(cap);
    s.tensors.resize(kernel.tensor_count);
    if (s.require(sms >= 0, "sms must not be negative")) kernel.describe(s);
    if (s.refusal) return failure(Code::invalid_argument, prefix + s.refusal);
    if (!s.has_output) return {};

    const TargetConfigs* built = nullptr;
    KERNELCTL_TRY(find_target_configs(kernel, s, built));
    const Query query{kernel, *built, s, {kernel.size_slots.begin(), kernel.size_slots.end()}, context->gpu.sms, cap};
    const Config* chosen = nullptr;
    const auto runs = [&](const Candidate& candidate) {
        const Config& config = kernel.configs[candidate.config];
        if (!evaluate(config, s, plan) || !fits(config, plan, s)) return false;
        plan.selection = {config.variant, config.text, candidate.source, plan.selection.workspace_bytes};
        return chosen = &config, true;
    };
    const auto needs_no_workspace = [&](const Candidate& candidate) { return runs(candidate) && !plan.selection.workspace_bytes; };
    if ((purpose == Purpose::launch_without_workspace && look_up(query, needs_no_workspace)) || look_up(query, runs)) {
        plan.tensors = s.tensors;
        return to_launch ? load_plan(*context, *chosen, plan) : Status{};
    }
    const char* none = kernel.batch_slots.size == 0 ? "no variant builds for this GPU" : "no batch-invariant config can run this";
    return failure(Code::no_config, prefix + (s.refusal ? s.refusal : none));
}

// Returns the largest power of two, up to 256, that divides an address, or 0 for null.
inline Int alignment(const void* pointer) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(pointer);
    return Int(std::min<std::uintptr_t>(address & (0 - address), 256));
}

// Returns the number that expressions know a compile-time choice by, or -1 for a value outside its enum.
template <class Enum>
Int string_id(Enum choice, std::initializer_list<Int> numbers) {
    return std::size_t(choice) < numbers.size() ? numbers.begin()[std::size_t(choice)] : -1;
}

// All that a plan depends on. It is also its own hash function.
template <std::size_t Count>
struct PlanKey {
    unsigned long long context;
    GreenContext green;
    Int sms;
    Purpose purpose;
    std::array<Int, Count> values;

    bool operator==(const PlanKey& other) const {
        return context == other.context && green == other.green && sms == other.sms && purpose == other.purpose && values == other.values;
    }
    std::size_t operator()(const PlanKey& key) const {
        std::uint64_t hash = key.context * 31 + key.sms;
        for (const Int value : key.values) hash = (hash ^ hash >> 29 ^ std::uint64_t(value)) * 0x9e3779b97f4a7c15;
        return std::size_t(hash);
    }
};

// Enqueues a call. Each thread remembers its own plans, so it finds one for a shape that it has seen without a lock.
template <const Kernel& kernel, std::size_t Count>
Status launch(const std::array<Int, Count>& values, std::initializer_list<const void*> tensors, std::initializer_list<ScalarValue> scalars,
              CUstream stream, const Options& options) try {
    thread_local std::unordered_map<PlanKey<Count>, Plan, PlanKey<Count>> plans;
    PlanKey<Count> key{0, {}, options.sms, options.workspace ? Purpose::launch : Purpose::launch_without_workspace, values};
    KERNELCTL_CALL(cuCtxGetId, nullptr, &key.context);
    KERNELCTL_TRY(green_context_of(stream, key.green));
    auto found = plans.find(key);
    if (found == plans.end()) {
        Plan plan;
        KERNELCTL_TRY(make_plan(kernel, {values.begin(), values.end()}, options.sms, stream, key.purpose, plan));
        if (plans.size() >= 16384) plans.clear();
        found = plans.emplace(key, std::move(plan)).first;
    }
    return enqueue(found->second, {tensors.begin(), scalars.begin(), stream, options});
} catch (const std::bad_alloc&) {
    return {Code::out_of_host_memory, "out of host memory"};
}

// Says what a call would run.
template <std::size_t Count>
Status select(const Kernel& kernel, const std::array<Int, Count>& values, const Options& options, Selection& selection) try {
    Plan plan;
    KERNELCTL_TRY(make_plan(kernel, {values.begin(), values.end()}, options.sms, options.query_stream, Purpose::query, plan));
    selection = plan.selection;
    return {};
} catch (const std::bad_alloc&) {
    return {Code::out_of_host_memory, "out of host memory"};
}

// Works out the first extent of one of a call's tensors, which is 0 if the problem lacks that tensor. It needs no GPU.
template <std::size_t Count>
Status first_extent(const Kernel& kernel, const std::array<Int, Count>& values, int tensor, Int& extent) try {
    Scope s;
    s.values.assign(values.begin(), values.end());
    s.tensors.resize(kernel.tensor_count);
    kernel.describe(s);
    if (s.refusal) return failure(Code::invalid_argument, std::string(kernel.name) + ": " + s.refusal);
    extent = s.tensors[tensor].exists ? s.tensors[tensor].axes[0].extent : 0;
    return {};
} catch (const std::bad_alloc&) {
    return {Code::out_of_host_memory, "out of host memory"};
}

// Loads every cubin for the current context's GPU.
inline Status load_all() try {
    const std::lock_guard<std::mutex> guard(contexts_mutex);
    Context* context;
    KERNELCTL_TRY(current_context(context));
    for (std::size_t index = 0; index < std::size(images); ++index)
        if (images[index].target == context->gpu.target || images[index].target == context->gpu.also_runs)
            KERNELCTL_TRY(context->load(int(index)));
    if (!context->loaded.empty()) return {};
    return failure(Code::wrong_gpu, std::string("the bundle is built for ") + built_for + ", and this GPU is " + context->gpu.architecture);
} catch (const std::bad_alloc&) {
    return {Code::out_of_host_memory, "out of host memory"};
}

#undef KERNELCTL_CALL
#undef KERNELCTL_TRY
