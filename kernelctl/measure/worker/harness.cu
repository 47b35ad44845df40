// These kernels keep inputs, references and comparisons on the device, so that large shapes are cheap.
// All loop over their elements, and work with any grid.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

using u8 = unsigned char;
using u64 = unsigned long long;

enum Type { F64, F32, F16, BF16, E4M3, E5M2, I8, I16, I32, I64, U8, U16, U32, U64, BOOL, C64, C128 };  // as in spec/dtypes.py
enum Mark { CHECKED, UNSPECIFIED, UNCHANGED };

#define FOR_EACH(i, n) \
    for (u64 i = blockIdx.x * u64(blockDim.x) + threadIdx.x; i < (n); i += gridDim.x * u64(blockDim.x))

// A complex element is two parts, each a float. Any other is one part. The functions below take a part's type.
static __device__ int parts_of(int type) { return type == C64 || type == C128 ? 2 : 1; }
static __device__ int part_type(int type) { return type == C64 ? F32 : type == C128 ? F64 : type; }

static __device__ int size_of(int type) {
    return type == F64 || type == I64 || type == U64 ? 8
         : type == F32 || type == I32 || type == U32 ? 4
         : type == F16 || type == BF16 || type == I16 || type == U16 ? 2 : 1;
}

static __device__ u64 load_bits(const void* data, u64 i, int size) {
    if (size == 8) return static_cast<const u64*>(data)[i];
    if (size == 4) return static_cast<const unsigned*>(data)[i];
    return size == 2 ? static_cast<const unsigned short*>(data)[i] : static_cast<const u8*>(data)[i];
}

static __device__ void store_bits(void* data, u64 i, int size, u64 bits) {
    if (size == 8) static_cast<u64*>(data)[i] = bits;
    if (size == 4) static_cast<unsigned*>(data)[i] = bits;
    if (size == 2) static_cast<unsigned short*>(data)[i] = bits;
    if (size == 1) static_cast<u8*>(data)[i] = bits;
}

static __device__ double decode(u64 bits, int type) {
    switch (type) {
        case F64: return __longlong_as_double(bits);
        case F32: return __uint_as_float(bits);
        case F16: return __half2float(__ushort_as_half(bits));
        case BF16: return __uint_as_float(bits << 16);
        case E4M3: return __half2float(__nv_cvt_fp8_to_halfraw(bits, __NV_E4M3));
        case E5M2: return __half2float(__nv_cvt_fp8_to_halfraw(bits, __NV_E5M2));
        default: return bits;
    }
}

static __device__ u64 encode(double value, int type) {
    switch (type) {
        case F64: return __double_as_longlong(value);
        case F32: return __float_as_uint(value);
        case F16: return __half_as_ushort(__float2half_rn(value));
        case BF16: return __bfloat16_as_ushort(__float2bfloat16_rn(value));
        case E4M3: return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
        case E5M2: return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2);
        case BOOL: return floor(value) != 0;
        default: return static_cast<long long>(floor(value));
    }
}

// Returns a well-mixed hash of x, by SplitMix64's output function.
static __device__ u64 scramble(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// Fills with normal values of mean a and deviation b, or else with uniform values in [a, b).
extern "C" __global__ void fill(void* data, u64 count, int type, bool normal, double a, double b, u64 seed) {
    count *= parts_of(type), type = part_type(type);
    FOR_EACH(i, count) {
        const u64 bits = scramble(scramble(seed) + i * 0x9e3779b97f4a7c15);
        const float u = ((bits >> 40) + 1) * 0x1p-24f, turn = (bits & 0xffffff) * 0x1p-23f;
        const double value = normal ? a + b * (sqrtf(-2 * logf(u)) * cospif(turn)) : a + (b - a) * ((bits >> 11) * 0x1p-53);
        store_bits(data, i, size_of(type), encode(value, type));
    }
}

// Sets every bit, which is a NaN in each float type, except where just that is the expected result.
extern "C" __global__ void poison(void* data, u64 count, int type, const void* expected, int expected_type) {
    count *= parts_of(type), type = part_type(type), expected_type = part_type(expected_type);
    const int size = size_of(type);
    const u64 ones = ~0ull >> (64 - 8 * size);
    FOR_EACH(i, count) store_bits(data, i, size, type == expected_type && load_bits(expected, i, size) == ones ? 0 : ones);
}

// A Magnitudes describes some values. All zeros mean that there are none.
struct Magnitudes {
    double squares, terms, extreme;

    __device__ void note(double size, double share, double rank) { squares += size * size, terms += share, extreme = max(extreme, rank); }
    __device__ void add_to(Magnitudes& total) const {
        if (!terms) return;
        atomicAdd(&total.squares, squares), atomicAdd(&total.terms, terms);
        atomicMax(reinterpret_cast<long long*>(&total.extreme), __double_as_longlong(extreme));
    }
};

// Adds up the finite, checked elements. totals[0] gets those under `large`, with their greatest size as its extreme, and
// totals[1] the others, with the reciprocal of their least.
extern "C" __global__ void sum_squares(const void* data, u64 count, int type, const u8* marks, double large, Magnitudes* totals) {
    Magnitudes below = {}, above = {};
    const int parts = parts_of(type);
    type = part_type(type);
    FOR_EACH(i, count * parts) {
        const double size = fabs(decode(load_bits(data, i, size_of(type)), type));
        if (!isfinite(size) || (marks && marks[i / parts] != CHECKED)) continue;
        if (size < large)
            below.note(size, 1.0 / parts, size);
        else
            above.note(size, 1.0 / parts, 1 / size);
    }
    below.add_to(totals[0]), above.add_to(totals[1]);
}

// A Finding counts the elements that a check found at fault. It holds the complement of the first one's index, so that
// all zeros mean that nothing was found.
struct Finding {
    u64 count, not_first;

    __device__ void note(u64 index) { count += 1, not_first = max(not_first, ~index); }
    __device__ void add_to(Finding& total) const {
        if (count) atomicAdd(&total.count, count), atomicMax(&total.not_first, not_first);
    }
};

// Compares an output with its expected values. findings[0] gets the elements that still hold their poison, and
// findings[1] all other wrong ones.
// `before` is the buffer as it was before the launch. `scale` may be null; `marks` too.
extern "C" __global__ void compare(const void* data, const void* before, u64 count, int type, bool poisoned,
                                   const void* expected, int expected_type, const u8* marks, const float* scale,
                                   double relative, double of_scale, Finding* findings) {
    const int parts = parts_of(type);
    type = part_type(type), expected_type = part_type(expected_type);
    const int size = size_of(type), expected_size = size_of(expected_type);
    Finding unwritten{}, wrong{};
    FOR_EACH(i, count) {
        const int mark = marks ? marks[i] : CHECKED;
        if (mark == UNSPECIFIED) continue;
        bool good = true, untouched = true;
        double error = 0, magnitude = 0;  // over the finite parts of a float
        for (u64 part = i * parts; part < (i + 1) * parts; ++part) {
            const u64 bits = load_bits(data, part, size), want_bits = load_bits(expected, part, expected_size);
            const bool same = bits == load_bits(before, part, size);
            const double got = decode(bits, type), want = decode(want_bits, expected_type);
            untouched &= same;
            if (type >= I8) good &= bits == want_bits;
            else if (isnan(want)) good &= isnan(got) && !(poisoned && same);
            else if (isinf(want) || !isfinite(got)) good &= got == want;
            else error = hypot(error, got - want), magnitude = hypot(magnitude, want);
        }
        good &= error == 0 || error <= relative * magnitude + of_scale * (scale ? scale[i] : 1);
        if (mark == UNCHANGED ? !untouched : !good) (mark == CHECKED && poisoned && untouched ? unwritten : wrong).note(i);
    }
    unwritten.add_to(findings[0]);
    wrong.add_to(findings[1]);
}

// Finds the bytes that differ from `original` or, if that is null, from `value`.
extern "C" __global__ void differ(const u8* data, const u8* original, u64 bytes, int value, Finding* finding) {
    Finding found{};
    const auto check_byte = [&](u64 i) {
        if (data[i] != (original ? original[i] : value)) found.note(i);
    };
    const bool wide = original && (u64(data) | u64(original)) % 16 == 0;
    const u64 vectors = wide ? bytes / 16 : 0;
    FOR_EACH(i, vectors) {
        const ulonglong2 a = reinterpret_cast<const ulonglong2*>(data)[i];
        const ulonglong2 b = reinterpret_cast<const ulonglong2*>(original)[i];
        if (a.x != b.x || a.y != b.y)
            for (int j = 0; j < 16; ++j) check_byte(16 * i + j);
    }
    FOR_EACH(i, bytes - 16 * vectors) check_byte(16 * vectors + i);
    found.add_to(*finding);
}

// Reads a buffer larger than L2, which evicts all else and leaves nothing to write back.
extern "C" __global__ void sweep(const uint4* data, u64 vectors, unsigned* sink) {
    unsigned sum = 0;
    FOR_EACH(i, vectors) sum += data[i].x;
    if (sum == 0x5eed5eed) *sink = sum;
}

// Holds a stream until the host has queued all the work behind it, so that no delay of the host's is timed.
extern "C" __global__ void gate(const volatile unsigned* opened, unsigned gate_id, u64 patience_ns) {
    u64 start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (*opened != gate_id && now - start < patience_ns);
}

// Stands between two timed calls as a model's norm would: it is small, and never signals a dependent launch.
extern "C" __global__ void spacer(unsigned* sink) { *sink = 0; }
