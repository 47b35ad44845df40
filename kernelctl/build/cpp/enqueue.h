// How a plan is put on a stream, with one call's pointers and scalars.

// What may differ between calls that share a plan.
struct CallArguments {
    const void* const* tensors;
    const ScalarValue* scalars;
    CUstream stream;
    const Options& options;
};

// Returns the address of a buffer. Buffers are the tensors, and then the regions of the workspace.
inline CUdeviceptr address_of(const Plan& plan, const CallArguments& call, std::size_t buffer) {
    if (buffer < plan.tensors.size()) return CUdeviceptr(call.tensors[buffer]);
    const Plan::Region& region = plan.regions[buffer - plan.tensors.size()];
    return region.size ? CUdeviceptr(call.options.workspace) + region.offset : 0;
}

// Refuses an output that overlaps another tensor, unless it is the very same view and `may_alias` allows that.
inline Status check_overlaps(const Plan& plan, const CallArguments& call) {
    const auto may_alias = [&](int output, int other) {
        const std::vector<int>& allowed = plan.tensors[output].may_alias;
        return std::count(allowed.begin(), allowed.end(), other) != 0;
    };
    for (int output = 0; output < int(plan.tensors.size()); ++output) {
        const TensorLayout& a = plan.tensors[output];
        for (int other = 0; a.written && other < int(plan.tensors.size()); ++other) {
            const TensorLayout& b = plan.tensors[other];
            const CUdeviceptr a_address = address_of(plan, call, output), b_address = address_of(plan, call, other);
            if (other == output) continue;
            const bool allowed = may_alias(output, other) || may_alias(other, output);
            if (allowed && a_address == b_address && a.type == b.type && a.axes == b.axes) continue;
            if (!overlap(a_address, a, b_address, b)) continue;
            const char* why = allowed ? ", which is allowed only if both have the same address, type, shape and strides"
                                      : ", and the manifest's `may_alias` does not allow that";
            return failure(Code::invalid_argument, std::string("the output ") + a.name + " overlaps " + b.name + why);
        }
    }
    return {};
}

// Refuses a workspace that is missing, too small, misaligned or part of a tensor.
inline Status check_workspace(const Plan& plan, const CallArguments& call) {
    const CUdeviceptr workspace = CUdeviceptr(call.options.workspace);
    const Int needed = Int(plan.selection.workspace_bytes);
    if (!workspace || workspace % 256 || call.options.workspace_bytes < std::size_t(needed))
        return failure(Code::workspace_too_small, "the workspace must have " + std::to_string(needed) + " bytes, aligned to 256");
    TensorLayout used;
    used.bytes = used.element_bytes = needed;
    for (std::size_t index = 0; index < plan.tensors.size(); ++index)
        if (overlap(workspace, used, address_of(plan, call, index), plan.tensors[index]))
            return failure(Code::invalid_argument, std::string("the workspace overlaps ") + plan.tensors[index].name);
    return {};
}

// Zeroes the regions of the workspace that must be zero when the kernel starts.
inline Status clear_workspace(const Plan& plan, const CallArguments& call) {
    const CUdeviceptr workspace = CUdeviceptr(call.options.workspace);
    if (plan.reset_bytes && !call.options.workspace_is_clean) KERNELCTL_CALL(cuMemsetD8Async, workspace, 0, plan.reset_bytes, call.stream);
    for (const Plan::Region& region : plan.regions)
        if (region.kind == WorkspaceKind::zeroed && region.size)
            KERNELCTL_CALL(cuMemsetD8Async, workspace + region.offset, 0, region.size, call.stream);
    return {};
}

// Copies tensors to the `__constant__` symbols that a launch names.
inline Status copy_constants(const PlannedLaunch& launch, CUmodule module, const CallArguments& call) {
    for (const PlannedLaunch::Constant& constant : launch.constants) {
        CUdeviceptr address;
        std::size_t room;
        KERNELCTL_CALL(cuModuleGetGlobal, &address, &room, module, constant.symbol);
        if (constant.bytes > room) return failure(Code::invalid_argument, std::string("too much data for ") + constant.symbol);
        KERNELCTL_CALL(cuMemcpyDtoDAsync, address, CUdeviceptr(call.tensors[constant.tensor]), constant.bytes, call.stream);
    }
    return {};
}

// Completes a launch's arguments with the call's pointers, scalars and tensor maps, and launches it.
inline Status launch_kernel(const Plan& plan, const PlannedLaunch& launch, CUfunction function, const CallArguments& call) {
    alignas(128) unsigned char bytes[max_argument_bytes];
    std::copy(launch.fixed.begin(), launch.fixed.end(), bytes);
    for (const auto [offset, buffer] : launch.pointers) {
        const CUdeviceptr address = address_of(plan, call, buffer);
        std::memcpy(bytes + offset, &address, sizeof address);
    }
    for (const auto [offset, index, store] : launch.scalars) store(bytes + offset, call.scalars[index]);
    for (const TensorMapArg& map : launch.maps) {
        static const cuuint32_t ones[5] = {1, 1, 1, 1, 1};
        CUtensorMap encoded;
        KERNELCTL_CALL(cuTensorMapEncodeTiled, &encoded, map.type, map.rank, reinterpret_cast<void*>(address_of(plan, call, map.buffer)), map.extents,
                       map.strides, map.box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, map.swizzle,
                       map.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
        std::memcpy(bytes + map.offset, &encoded, sizeof encoded);
    }
    void* arguments[max_arguments];
    for (std::size_t i = 0; i + 1 < launch.starts.size(); ++i) arguments[i] = bytes + launch.starts[i];

    CUlaunchAttribute attributes[3] = {};
    unsigned count = 0;
    if (launch.cluster_size() > 1) {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        attributes[count++].value.clusterDim = {unsigned(launch.cluster[0]), unsigned(launch.cluster[1]), unsigned(launch.cluster[2])};
    }
    if (launch.pdl && call.options.pdl) {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (launch.cooperative) {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        attributes[count++].value.cooperative = 1;
    }
    const CUlaunchConfig config{unsigned(launch.grid[0]),  unsigned(launch.grid[1]),  unsigned(launch.grid[2]),
                                unsigned(launch.block[0]), unsigned(launch.block[1]), unsigned(launch.block[2]),
                                unsigned(launch.shared),   call.stream,               attributes,              count};
    KERNELCTL_CALL(cuLaunchKernelEx, &config, function, arguments, nullptr);
    return {};
}

// Checks a call's buffers, and enqueues all that its plan does.
inline Status enqueue(const Plan& plan, const CallArguments& call) {
    const bool has_workspace = plan.selection.workspace_bytes != 0;
    KERNELCTL_TRY(check_overlaps(plan, call));
    if (has_workspace) KERNELCTL_TRY(check_workspace(plan, call));

    Capture capture;
    ResourceLock constants_lock, workspace_lock;
    std::vector<Module> modules;
    if (plan.has_constants || (has_workspace && is_per_thread(call.stream))) KERNELCTL_TRY(capture_of(call.stream, capture));
    if (PrivateModules* own = nullptr; plan.has_constants) {
        KERNELCTL_TRY(private_modules(*plan.context, plan, call.stream, capture, own, modules));
        KERNELCTL_TRY(constants_lock.acquire(*own, call.stream, capture));
    }
    if (has_workspace) {
        KERNELCTL_TRY(workspace_lock.acquire(workspace_resource(plan.context, call.options.workspace), call.stream, capture));
        KERNELCTL_TRY(clear_workspace(plan, call));
    }
    for (const auto [tensor, offset, size] : plan.unused_rows)
        KERNELCTL_CALL(cuMemsetD8Async, address_of(plan, call, tensor) + offset, 0, size, call.stream);
    for (std::size_t i = 0; i < plan.launches.size(); ++i) {
        const PlannedLaunch& launch = plan.launches[i];
        if (plan.has_constants) KERNELCTL_TRY(copy_constants(launch, modules[i].handle, call));
        KERNELCTL_TRY(launch_kernel(plan, launch, plan.has_constants ? modules[i].function : launch.function, call));
    }
    return {};
}
