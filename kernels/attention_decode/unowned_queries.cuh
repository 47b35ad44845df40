// Writes the outputs of the query tokens that `query_starts` gives to no request, such as those that pad a batch.
#pragma once
#include "softmax.cuh"

// The warps of the whole grid take a token each. `warp` counts the `warps` of this block that call it.
KC_DEVICE void zero_unowned_queries(const Arguments& args, Element* out, float* lse, int warp, int warps) {
    const i64 block = (i64(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const i64 blocks = i64(gridDim.z) * gridDim.y * gridDim.x;
    const int heads = args.kv_heads * args.group;
#pragma unroll 1
    for (i64 position = block + warp * blocks; position < args.queries; position += warps * blocks) {
        bool is_owned = false;
#pragma unroll 4
        for (int request = lane_id(); request < args.batch; request += WARP) {
            const QueryRange queries = QueryRange::of(args, request);
            is_owned |= u64(position - queries.first) < u32(queries.count);
        }
        if (__any_sync(~0u, is_owned)) continue;
#pragma unroll 1
        for (int i = lane_id(); i < heads * (HEAD / 4); i += WARP) reinterpret_cast<uint2*>(out + position * heads * HEAD)[i] = {};
#pragma unroll 1
        for (int head = lane_id(); with_lse && head < heads; head += WARP) lse[position * heads + head] = minus_infinity();
    }
}
