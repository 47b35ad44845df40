#include "widen.cuh"

extern "C" __global__ void widen_all(const kc::u32* packed, uint2* wide) {
    const kc::u32 bytes = packed[threadIdx.x];
    wide[threadIdx.x] = widen<signed char>(bytes);
    wide[blockDim.x + threadIdx.x] = widen<kc::e4m3>(bytes);
    wide[2 * blockDim.x + threadIdx.x] = widen_e4m3_by_shifts(bytes);
}
