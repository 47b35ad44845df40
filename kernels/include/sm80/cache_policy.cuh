// How long L2 keeps what a load brings in, for sm80 and later.
#pragma once
#include "../common.cuh"

namespace kc {

struct CachePolicy {
    u64 bits;

    // Bytes that are read once leave L2 first. So a layer's weights push out neither the activations nor any kernel's code.
    KC_DEVICE explicit CachePolicy(bool is_read_once) {
        if (is_read_once)
            asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
        else
            asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(bits));
    }
};

}  // namespace kc
