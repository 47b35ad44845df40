// Rotary position embedding, and appending the new token's key and value to the caches.
#pragma once
#include "arguments.cuh"
#if !rope_none && kv_fp8
#include <cuda_fp8.h>
#endif

KC_DEVICE float2 unpack(u32 pair) { return {to_float(Element{u16(pair)}), to_float(Element{u16(pair >> 16)})}; }

KC_DEVICE u32 load_pair(const Element* vector, int d) { return *reinterpret_cast<const u32*>(vector + d); }

// Returns elements d and d + 1 of a head's vector, rotated for this position.
KC_DEVICE float2 rotated_pair(const Arguments& args, const Element* vector, int d, int position) {
    const float2* angles = args.rope_table + i64(position) * (HEAD / 2);
    const auto rotate = [](float own, float partner, float2 cos_sin) {
        return fmaf(own, cos_sin.x, __fmul_rn(partner, cos_sin.y));
    };
    const float2 own = unpack(load_pair(vector, d));
    if constexpr (ROPE == Rope::gptj) return {rotate(own.x, -own.y, angles[d / 2]), rotate(own.y, own.x, angles[d / 2])};
    const float2 partner = unpack(load_pair(vector, d < HEAD / 2 ? d + HEAD / 2 : d - HEAD / 2));
    const float sign = d < HEAD / 2 ? -1 : 1;
    angles += d % (HEAD / 2);
    return {rotate(own.x, sign * partner.x, angles[0]), rotate(own.y, sign * partner.y, angles[1])};
}

// Stores two values in a cache, divided by its scale and rounded to nearest. The 8-bit types saturate.
KC_DEVICE void store_pair(Stored* destination, float2 real, float scale) {
    const float2 pair{real.x / scale, real.y / scale};
#if !rope_none && kv_fp8
    *reinterpret_cast<u16*>(destination) = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
#elif kv_i8
    const auto narrow = [](float x) { return Stored(min(max(__float2int_rn(x), -128), 127)); };
    *reinterpret_cast<char2*>(destination) = {narrow(pair.x), narrow(pair.y)};
#else
    *reinterpret_cast<u32*>(destination) = pack<Element>(pair.x, pair.y);
#endif
}

// Writes the new key and value at `offset` in the caches. The warp that calls it then loads the token like any other.
KC_DEVICE void append_token(const Arguments& args, int request, int kv_head, int position, i64 offset) {
    const Element* key = args.k_new + request * args.k_new_stride + kv_head * HEAD;
    const Element* value = args.v_new + request * args.v_new_stride + kv_head * HEAD;
    for (int d = 2 * lane_id(); d < HEAD; d += 2 * WARP) {
        store_pair(args.k_append + offset + d, rotated_pair(args, key, d, position), args.key_scale(kv_head));
        store_pair(args.v_append + offset + d, unpack(load_pair(value, d)), args.value_scale(kv_head));
    }
    __threadfence_block();
    __syncwarp();
}
