// A driver that records launches, one line each, in the form that test_header.py gives those of the Python fake.
// Each thread's context is whatever fake_use_card() last gave it, and at first an H100's. Stream 1000 + N belongs to a
// green context of N SMs. There is also one log of all threads' commands, for test_header_calls.py.
#include <cuda.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

const int* fake_parameter_sizes(const char* symbol, unsigned checksum);  // the list ends with 0

namespace {

struct Card {
    std::string name;
    int major, minor, sms, max_shared;
    unsigned long long context;
};

struct Module {
    std::uint32_t checksum;
};

struct Function {
    const Module* module;
    std::string symbol;
    unsigned long long context;
    int dynamic_shared = 48 << 10;
};

thread_local Card card{"NVIDIA H100 80GB HBM3", 9, 0, 132, 232448, 1};
thread_local std::string record;
thread_local int loads;
thread_local std::uintptr_t capturing_into;

using UserObject = std::pair<CUhostFn, void*>;
std::multimap<std::uintptr_t, UserObject> graph_objects;
std::mutex log_mutex;
std::string shared_log;
bool pauses;

// Adds a line to the log of all threads. A pause after it lets another thread in, unless the caller holds a lock.
template <class... Numbers>
void log_command(const char* what, Numbers... numbers) {
    {
        const std::lock_guard<std::mutex> guard(log_mutex);
        shared_log += what;
        ((shared_log += " " + std::to_string(numbers)), ...);
        shared_log += "\n";
    }
    if (pauses) usleep(50);
}

unsigned green_sms(CUstream stream) { return std::uintptr_t(stream) > 1000 ? std::uintptr_t(stream) - 1000 : 0; }

template <class... Numbers>
void note(const char* what, Numbers... numbers) {
    record += what;
    ((record += " " + std::to_string(numbers)), ...);
}

// Tells cubins apart: the sum of an ELF file's words, up to its section table.
std::uint32_t checksum(const unsigned char* image) {
    std::uint64_t end;
    std::memcpy(&end, image + 0x28, sizeof end);
    std::uint32_t sum = 0, word;
    for (std::uint64_t at = 0; at + 4 <= end; at += 4) std::memcpy(&word, image + at, 4), sum += word;
    return sum;
}

}  // namespace

void fake_use_card(const char* name, int major, int minor, int sms, int max_shared, unsigned long long context) {
    card = {name, major, minor, sms, max_shared, context};
}

std::string fake_take_record() { return std::exchange(record, ""); }

int fake_modules_loaded() { return loads; }

// These are called through ctypes, so all return text.
extern "C" {
const char* fake_take_log() {
    static std::string taken;
    return (taken = std::exchange(shared_log, "")).c_str();
}

const char* fake_count_loads() {
    static std::string count;
    return (count = std::to_string(loads)).c_str();
}

const char* fake_pause_after_commands() { return pauses = true, ""; }

// Every stream of this thread is now being captured into that graph. 0 ends the capture.
const char* fake_capture_into(std::uintptr_t graph) { return capturing_into = graph, ""; }

const char* fake_destroy_graph(std::uintptr_t graph) {
    for (auto [each, end] = graph_objects.equal_range(graph); each != end; ++each) each->second.first(each->second.second);
    return graph_objects.erase(graph), "";
}
}

CUresult cuStreamGetCaptureInfo(CUstream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph, const CUgraphNode**,
                                const CUgraphEdgeData**, size_t*) {
    *status = capturing_into ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return *id = capturing_into, *graph = CUgraph(capturing_into), CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn destroy, unsigned, unsigned) {
    return *object = CUuserObject(new UserObject{destroy, pointer}), CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
    return graph_objects.emplace(std::uintptr_t(graph), *reinterpret_cast<UserObject*>(object)), CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) { return *event = CUevent(new char), CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream) { return log_command("record", std::uintptr_t(event)), CUDA_SUCCESS; }

CUresult cuStreamWaitEvent(CUstream, CUevent event, unsigned) { return log_command("wait", std::uintptr_t(event)), CUDA_SUCCESS; }

CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* green) { return *green = CUgreenCtx(std::uintptr_t(green_sms(stream))), CUDA_SUCCESS; }

CUresult cuGreenCtxGetDevResource(CUgreenCtx green, CUdevResource* share, CUdevResourceType) {
    return share->sm.smCount = std::uintptr_t(green), CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return (*id = card.context) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int size, CUdevice) { return card.name.copy(name, size), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
    *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? card.major
           : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? card.minor
           : which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? card.sms : card.max_shared;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    const auto* bytes = static_cast<const unsigned char*>(image);
    const bool is_cubin = bytes[0] == 0x7F;  // and not PTX
    return ++loads, *module = CUmodule(new Module{is_cubin ? checksum(bytes) : 0}), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
    *function = CUfunction(new Function{reinterpret_cast<const Module*>(module), symbol, card.context});
    return CUDA_SUCCESS;
}

// A module's symbol has the module's own address.
CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule module, const char*) {
    return *address = CUdeviceptr(module), *size = 4096, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int value) {
    return reinterpret_cast<Function*>(function)->dynamic_shared = value, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig* config) {
    const int of_132[] = {132, 66, 39, 30, 22, 17, 15, 15};
    if (const unsigned share = green_sms(config->hStream)) return *count = share / config->gridDimX - 1, CUDA_SUCCESS;
    return *count = of_132[config->gridDimX - 1] * card.sms / 132, CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
    log_command("set");
    return note("|set", address, value, size, std::uintptr_t(stream)), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr destination, CUdeviceptr source, size_t size, CUstream stream) {
    log_command("copy", destination);
    return note("|copy", source, size, std::uintptr_t(stream)), CUDA_SUCCESS;
}

// The layout of TENSOR_MAP in fake_kernels.py.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* extents,
                                const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill) {
    if (std::uintptr_t(map) % 64 || std::uintptr_t(address) % 16) return CUDA_ERROR_INVALID_VALUE;
    auto* bytes = static_cast<unsigned char*>(std::memset(map, 0, sizeof *map));
    std::memcpy(bytes, &address, 8);
    bytes[8] = type, bytes[9] = rank, bytes[10] = swizzle | promotion << 4;
    std::memcpy(bytes + 11, extents, 8 * rank);
    std::memcpy(bytes + 51, strides, 8 * (rank - 1));
    std::memcpy(bytes + 91, box, 4 * rank);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments, void**) {
    const Function& function = *reinterpret_cast<Function*>(handle);
    if (function.context != card.context) return CUDA_ERROR_INVALID_HANDLE;
    if (int(config->sharedMemBytes) > function.dynamic_shared || config->hStream == CUstream(666)) return CUDA_ERROR_INVALID_VALUE;
    unsigned cluster[] = {1, 1, 1}, pdl = 0;
    for (const CUlaunchAttribute* each = config->attrs; each != config->attrs + config->numAttrs; ++each) {
        if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) std::memcpy(cluster, &each->value.clusterDim, sizeof cluster);
        pdl |= each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        if (each->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && each->value.cooperative) record += "|cooperative";
    }
    note(("|" + function.symbol).c_str(), function.module->checksum, config->gridDimX, config->gridDimY, config->gridDimZ,
          config->blockDimX, config->blockDimY, config->blockDimZ, cluster[0], cluster[1], cluster[2], config->sharedMemBytes, pdl,
          std::uintptr_t(config->hStream));
    log_command("launch", std::uintptr_t(function.module), config->gridDimX, config->gridDimY);
    for (const int* size = fake_parameter_sizes(function.symbol.c_str(), function.module->checksum); *size; ++size) {
        record += " ";
        const auto* bytes = static_cast<const unsigned char*>(*arguments++);
        for (int i = 0; i < *size; ++i) record += {"0123456789abcdef"[bytes[i] >> 4], "0123456789abcdef"[bytes[i] & 15]};
    }
    return CUDA_SUCCESS;
}
