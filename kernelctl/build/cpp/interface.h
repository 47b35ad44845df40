enum class Code {
    ok,
    invalid_argument,     // a size, stride or pointer breaks the kernel's contract, or buffers overlap
    not_in_bundle,        // a compile-time choice that `kernelctl build --workload` was not asked for
    wrong_gpu,            // an architecture that `kernelctl build --target` was not asked for
    no_config,            // no config in the bundle is legal for the problem
    workspace_too_small,  // missing, too small, or not aligned to 256 bytes
    driver,               // `message` names the call, and `result` is what it returned
    out_of_host_memory,
};

struct [[nodiscard]] Status {
    Code code = Code::ok;
    const char* message = "ok";  // valid until this thread's next call into this header
    CUresult result = CUDA_SUCCESS;

    bool ok() const { return code == Code::ok; }
};

struct Options {
    // Device memory for the kernel's own use. Calls that may run at the same time, on different streams or in
    // different graphs, each need their own. Threads that pass one stream, or CU_STREAM_PER_THREAD, may share one.
    void* workspace = nullptr;
    std::size_t workspace_bytes = 0;
    // Saves a memset per call. Set it if the workspace was zeroed once, and only these functions have used it since.
    bool workspace_is_clean = false;
    int sms = 0;      // the most SMs that the kernel may use; 0 is all that its stream has
    bool pdl = true;  // programmatic dependent launch, for kernels that have it
    // The stream that NAME_select and NAME_workspace_size answer for. It matters only if a green context made it.
    CUstream query_stream = nullptr;
};

// What a call would run. The strings last as long as the program.
struct Selection {
    const char* variant = "";
    const char* config = "";
    const char* source = "default";  // exact, predicted, neighbour, borrowed, estimate or default
    std::size_t workspace_bytes = 0;
};

// A size that takes the manifest's default, or a stride that takes its usual value.
inline constexpr std::int64_t unset = INT64_MIN;

// Loads every cubin into the current context, so that calls need not.
Status preload() noexcept;
