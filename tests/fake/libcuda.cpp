// A driver that records launches, one line each, in the form that test_header.py gives those of the Python fake.
// Each thread's context is whatever fake_use_card() last gave it.
#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

extern const std::map<std::string, std::vector<int>> fake_parameter_sizes;  // by symbol

namespace {

struct Card {
    std::string name;
    int major, minor, sms, max_shared;
    unsigned long long context;
};

struct Function {
    const unsigned char* image;
    std::string symbol;
    unsigned long long context;
    int dynamic_shared = 48 << 10;
};

thread_local Card card;
thread_local std::string record;
thread_local int loads;
constexpr CUdeviceptr CONSTANTS = 0xC0000;

template <class... Numbers>
void write(const char* what, Numbers... numbers) {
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

CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return (*id = card.context) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int size, CUdevice) { return card.name.copy(name, size), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
    *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? card.major
           : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? card.minor
           : which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? card.sms : card.max_shared;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) { return ++loads, *module = CUmodule(image), CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
    *function = CUfunction(new Function{reinterpret_cast<const unsigned char*>(module), symbol, card.context});
    return CUDA_SUCCESS;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* size, CUmodule, const char*) {
    return *address = CONSTANTS, *size = 4096, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int value) {
    return reinterpret_cast<Function*>(function)->dynamic_shared = value, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig* config) {
    const int of_132[] = {132, 66, 39, 30, 22, 17, 15, 15};
    return *count = of_132[config->gridDimX - 1] * card.sms / 132, CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
    return write("|set", address, value, size, std::uintptr_t(stream)), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr, CUdeviceptr source, size_t size, CUstream stream) {
    return write("|copy", source, size, std::uintptr_t(stream)), CUDA_SUCCESS;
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
    }
    write(("|" + function.symbol).c_str(), checksum(function.image), config->gridDimX, config->gridDimY, config->gridDimZ,
          config->blockDimX, config->blockDimY, config->blockDimZ, cluster[0], cluster[1], cluster[2], config->sharedMemBytes, pdl,
          std::uintptr_t(config->hStream));
    for (const int size : fake_parameter_sizes.at(function.symbol)) {
        record += " ";
        const auto* bytes = static_cast<const unsigned char*>(*arguments++);
        for (int i = 0; i < size; ++i) record += {"0123456789abcdef"[bytes[i] >> 4], "0123456789abcdef"[bytes[i] & 15]};
    }
    return CUDA_SUCCESS;
}
