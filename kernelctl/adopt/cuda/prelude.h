// What libclang reads in place of the CUDA and standard headers: only the names that kernels' signatures use.
#define __CUDACC__ 1
#define __NVCC__ 1
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define CUDA_VERSION 13000
#define CUDART_VERSION 13000
#define __global__ __attribute__((annotate("global")))
#define __constant__ __attribute__((annotate("constant")))
#define __launch_bounds__(...) __attribute__((annotate("launch_bounds " #__VA_ARGS__)))
#define __cluster_dims__(...) __attribute__((annotate("cluster " #__VA_ARGS__)))
#define __maxnreg__(...)
#define __align__(...)
#define __host__
#define __device__
#define __shared__
#define __managed__
#define __noinline__
#define __grid_constant__
#define __forceinline__ inline
#define CUTLASS_GLOBAL __global__
#define C10_LAUNCH_BOUNDS_1 __launch_bounds__
#define C10_LAUNCH_BOUNDS_2 __launch_bounds__

#define INTEGERS(bits, type) typedef signed type int##bits##_t; typedef unsigned type uint##bits##_t;
INTEGERS(8, char) INTEGERS(16, short) INTEGERS(32, int) INTEGERS(64, long) INTEGERS(ptr, long)
#undef INTEGERS
typedef unsigned long size_t, ulong;
typedef long ptrdiff_t, ssize_t;
typedef unsigned uint;
typedef unsigned short ushort;

#define VECTORS(name, type) \
    struct name##1 { type x; }; struct name##2 { type x, y; }; \
    struct name##3 { type x, y, z; }; struct name##4 { type x, y, z, w; };
VECTORS(char, signed char) VECTORS(uchar, unsigned char) VECTORS(short, short) VECTORS(ushort, unsigned short)
VECTORS(int, int) VECTORS(uint, unsigned) VECTORS(long, long) VECTORS(ulong, unsigned long)
VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long) VECTORS(float, float) VECTORS(double, double)
#undef VECTORS
struct dim3 { unsigned x, y, z; };

struct __half {};
struct __nv_bfloat16 {};
struct __half2 { __half x, y; };
struct __nv_bfloat162 { __nv_bfloat16 x, y; };
struct __nv_fp8_e4m3 {};
struct __nv_fp8_e5m2 {};
struct cuFloatComplex {};
struct cuDoubleComplex {};
struct CUtensorMap {};
typedef __half half;
typedef __half2 half2;
typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;
typedef cuFloatComplex cuComplex;
typedef struct CUstream_st* cudaStream_t;
namespace c10 { struct Half {}; struct BFloat16 {}; struct Float8_e4m3fn {}; struct Float8_e5m2 {}; }
namespace at { using namespace c10; }
namespace torch { struct Tensor {}; }

namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::size_t, ::ptrdiff_t;
template <bool, class T = void> struct enable_if { using type = T; };
template <bool, class T = void> using enable_if_t = T;
template <bool, class T, class> struct conditional { using type = T; };
template <bool B, class T, class F> using conditional_t = typename conditional<B, T, F>::type;
template <class> struct complex {};
template <class T, T> struct integral_constant {};
template <bool B> using bool_constant = integral_constant<bool, B>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;
#define TRAIT(name) \
    template <class...> struct name { static constexpr bool value = true; }; \
    template <class...> constexpr bool name##_v = true;
TRAIT(is_same) TRAIT(is_integral) TRAIT(is_floating_point) TRAIT(is_arithmetic) TRAIT(is_signed) TRAIT(is_unsigned)
TRAIT(is_pointer) TRAIT(is_convertible) TRAIT(is_base_of) TRAIT(is_trivially_copyable)
#undef TRAIT
template <class> concept integral = true;
template <class> concept floating_point = true;
}
namespace cuda { namespace std { using namespace ::std; } }
namespace thrust { using ::std::complex; }
