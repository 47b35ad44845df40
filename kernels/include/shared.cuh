// Shared memory by its 32-bit addresses, which is how PTX wants it.
#pragma once
#include "common.cuh"

namespace kc {

// Returns the address of the block's dynamic shared memory, aligned for the widest swizzle.
KC_DEVICE u32 shared_base() {
    extern __shared__ __align__(1024) u8 dynamic_shared[];
    return __cvta_generic_to_shared(dynamic_shared);
}

KC_DEVICE u32 shared_bytes() {
    u32 bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return bytes;
}

// Returns where a byte lies in a tile whose rows are WIDTH (32, 64 or 128) bytes, as TMA and wgmma swizzle it. The tile must be
// aligned to 8 * WIDTH.
template <int WIDTH>
KC_DEVICE u32 swizzle(u32 offset) {
    return offset ^ (offset >> 7 & (WIDTH / 16 - 1)) << 4;
}

KC_DEVICE float load_shared_float(u32 address) {
    float v;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v) : "r"(address));
    return v;
}

KC_DEVICE float2 load_shared_float2(u32 address) {
    float2 v;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(address));
    return v;
}

KC_DEVICE float4 load_shared_float4(u32 address) {
    float4 v;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(address));
    return v;
}

KC_DEVICE void store_shared_float(u32 address, float v) { asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(v) : "memory"); }

KC_DEVICE void store_shared_float4(u32 address, const float (&v)[4]) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]) : "memory");
}

// Barrier 0 is __syncthreads().
KC_DEVICE void named_barrier_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

KC_DEVICE void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace kc
