// Integer helpers, asserts and debug printing, for every kernel.
#pragma once

#define KC_DEVICE __device__ __forceinline__

// When this fails, `tune` and `candidates` reject the config with the message.
#define KC_STATIC_ASSERT(condition, message) static_assert(condition, message)

// These compile to nothing unless kernelctl is run with --debug.
#ifdef KERNELCTL_DEBUG
#define KC_PRINT(format, ...) printf("[block %d thread %d] " format "\n", int(blockIdx.x), int(threadIdx.x), ##__VA_ARGS__)
#define KC_ASSERT(condition)                                                      \
    do {                                                                          \
        if (!(condition)) {                                                       \
            KC_PRINT("%s:%d: assertion failed: %s", __FILE__, __LINE__, #condition); \
            __trap();                                                             \
        }                                                                         \
    } while (false)
#else
#define KC_PRINT(...) ((void)0)
#define KC_ASSERT(condition) ((void)0)
#endif

namespace kc {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP = 32;

// Returns a / b rounded up, for a >= 0 and b > 0. It cannot overflow.
template <class T, class U>
KC_DEVICE constexpr T ceil_div(T a, U b) {
    return a / b + (a % b != 0);
}

template <class T, class U>
KC_DEVICE constexpr T round_up(T a, U b) {
    return ceil_div(a, b) * b;
}

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool CONDITION, class Yes, class No>
struct conditional {
    using type = Yes;
};
template <class Yes, class No>
struct conditional<false, Yes, No> {
    using type = No;
};
template <bool CONDITION, class Yes, class No>
using conditional_t = typename conditional<CONDITION, Yes, No>::type;

template <class To, class From>
KC_DEVICE To bit_cast(From value) {
    return __builtin_bit_cast(To, value);
}

KC_DEVICE int lane_id() { return threadIdx.x % WARP; }

#ifndef __HIP__
// Returns the warp's index. The shuffle tells the compiler that the value is the same across the warp, so it can use
// uniform registers.
KC_DEVICE int warp_id() { return __shfl_sync(~0u, threadIdx.x / WARP, 0); }
#endif

}  // namespace kc
