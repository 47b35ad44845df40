// What calls can share only if they run one after another: a workspace, and a module's constant memory.

// Returns whether the handle stands for a different stream in each thread.
inline bool is_per_thread(CUstream stream) {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    if (!stream) return true;
#endif
    return stream == CU_STREAM_PER_THREAD;
}

// The graph that a stream is being captured into. Both members are zero if there is none.
struct Capture {
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
};

inline Status capture_of(CUstream stream, Capture& capture) {
    CUstreamCaptureStatus state;
#if CUDA_VERSION >= 13000
    KERNELCTL_CALL(cuStreamGetCaptureInfo, stream, &state, &capture.id, &capture.graph, nullptr, nullptr, nullptr);
#else
    KERNELCTL_CALL(cuStreamGetCaptureInfo, stream, &state, &capture.id, &capture.graph, nullptr, nullptr);
#endif
    if (state != CU_STREAM_CAPTURE_STATUS_ACTIVE) capture = {};
    return {};
}

// Something on the GPU that only one call at a time may use.
struct SharedResource {
    std::mutex mutex;            // keeps two threads from interleaving their commands on one stream
    CUevent last_use = nullptr;  // orders the per-thread default streams, which look like one stream to their callers
};

// Holds a SharedResource while one call is enqueued.
class ResourceLock {
public:
    Status acquire(SharedResource& resource, CUstream stream, const Capture& capture) {
        lock_ = std::unique_lock<std::mutex>(resource.mutex);
        if (!is_per_thread(stream) || capture.graph) return {};
        if (!resource.last_use) KERNELCTL_CALL(cuEventCreate, &resource.last_use, CU_EVENT_DISABLE_TIMING);
        KERNELCTL_CALL(cuStreamWaitEvent, stream, resource.last_use, 0);
        event_ = resource.last_use, stream_ = stream;
        return {};
    }

    // Recording fails only once the context has failed, which the next call reports.
    ~ResourceLock() {
        if (event_) cuEventRecord(event_, stream_);
    }

private:
    std::unique_lock<std::mutex> lock_;
    CUevent event_ = nullptr;
    CUstream stream_ = nullptr;
};

// Returns what guards the workspace at an address.
inline SharedResource& workspace_resource(const Context* context, const void* workspace) {
    static std::mutex mutex;
    static auto& resources = *new std::map<std::pair<const Context*, const void*>, SharedResource>;
    const std::lock_guard<std::mutex> guard(mutex);
    return resources[{context, workspace}];
}

// The modules whose constant memory belongs to one stream or, during a capture, to that stream's part of one graph.
struct PrivateModules : SharedResource {
    std::map<int, Module> modules;  // by index into `images`
    std::atomic<bool> graph_is_destroyed{false};
};

// Sets `graph_is_destroyed` once every copy of the graph is destroyed, and every launch of it has finished.
inline Status watch_graph(CUgraph graph, PrivateModules& owner) {
    const CUhostFn mark = [](void* flag) { static_cast<std::atomic<bool>*>(flag)->store(true); };
    CUuserObject object;
    KERNELCTL_CALL(cuUserObjectCreate, &object, &owner.graph_is_destroyed, mark, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    KERNELCTL_CALL(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    return {};
}

// Finds a stream's own modules, and gives it any that the plan needs. Those of destroyed graphs are used again.
inline Status private_modules(Context& context, const Plan& plan, CUstream stream, const Capture& capture, PrivateModules*& own,
                              std::vector<Module>& modules) {
    using Owner = std::tuple<CUstream, cuuint64_t, std::thread::id>;
    static auto& by_context = *new std::map<const Context*, std::map<Owner, PrivateModules>>;
    const std::lock_guard<std::mutex> guard(contexts_mutex);
    auto& owners = by_context[&context];
    const Owner owner{stream, capture.id, capture.graph && is_per_thread(stream) ? std::this_thread::get_id() : std::thread::id()};
    if (!owners.count(owner)) {
        for (auto each = owners.begin(); each != owners.end();) {
            const bool is_unused = each->second.graph_is_destroyed;
            if (is_unused)
                for (const auto& [index, copy] : each->second.modules) context.spares[index].push_back(copy);
            each = is_unused ? owners.erase(each) : std::next(each);
        }
        if (capture.graph) KERNELCTL_TRY(watch_graph(capture.graph, owners[owner]));
    }
    own = &owners[owner];
    for (const PlannedLaunch& launch : plan.launches) {
        if (Module copy; !own->modules.count(launch.image)) {
            KERNELCTL_TRY(context.claim_copy(launch.image, copy));
            own->modules[launch.image] = copy;
        }
        modules.push_back(own->modules[launch.image]);
    }
    return {};
}
