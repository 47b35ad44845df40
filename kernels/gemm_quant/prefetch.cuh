// What a launch starts towards L2 with its first instructions, while it sets up and the previous kernel finishes.
#pragma once
#include "sm90/bulk.cuh"

// X goes first: behind the weights it would arrive last, and nothing could be multiplied meanwhile.
struct EarlyRows {
    const kc::u8* x;
    kc::i64 pitch;
    kc::u32 rows, bytes;  // there are no rows if X is too large, or is still being gathered

    // One thread of each block calls this.
    KC_DEVICE void prefetch() const {
#pragma unroll 1
        for (kc::u32 row = blockIdx.y * gridDim.x + blockIdx.x; row < rows; row += gridDim.x * gridDim.y) kc::prefetch_bytes(x + row * pitch, bytes);
    }
};
