"""This module has what CUB's and Thrust's headers need before NVRTC can compile their device parts.

Their host parts are declared in the same headers. The stand-ins declare just enough of the host's library for those to
parse, and define none of it, so that using a host part is an error.
"""

# With no host to run on, Thrust's algorithms are those that `thrust::seq` runs in one thread. Thrust specialises
# the traits of its pointers in `std`, and libcu++ looks there only under nvcc.
LIBRARY_PRELUDE = """
#define THRUST_DEVICE_SYSTEM THRUST_DEVICE_SYSTEM_CPP
#include <cuda/__cccl_config>
#undef _CCCL_HOST
#define _CCCL_HOST
#include <cuda/std/__iterator/iterator_traits.h>
#include <thrust/detail/config.h>
THRUST_NAMESPACE_BEGIN template <class, class, class, class> class pointer; THRUST_NAMESPACE_END
namespace std { template <class I> struct iterator_traits : ::cuda::std::iterator_traits<I> {}; }
template <class E, class T, class R, class D>
struct cuda::std::iterator_traits<thrust::pointer<E, T, R, D>> : ::std::iterator_traits<thrust::pointer<E, T, R, D>> {};
"""

_CUB = {
    "block/block_": "adjacent_difference discontinuity exchange histogram load merge_sort radix_rank radix_sort reduce "
    "scan store",
    "warp/warp_": "exchange load merge_sort reduce scan store",
    "thread/thread_": "load operators reduce scan store",
    "iterator/": "arg_index_input_iterator cache_modified_input_iterator cache_modified_output_iterator",
    "util_": "ptx type",
}
_STREAMS = """#pragma once
namespace std {
template <class Char> struct char_traits;
template <class Char, class Traits = char_traits<Char>> class basic_istream;
template <class Char, class Traits = char_traits<Char>> class basic_ostream;
using istream = basic_istream<char>;
using ostream = basic_ostream<char>;
struct ios_base { enum { failbit, dec, fixed, left, scientific, skipws }; };
template <class Stream> Stream& ws(Stream&);
}
"""
_EXCEPTIONS = """#pragma once
namespace std {
class string {
public:
    string(const char* = "");
    string& operator+=(const string&);
    const char* c_str() const;
    bool empty() const;
};
struct exception { virtual const char* what() const noexcept; };
struct bad_alloc : exception {};
struct runtime_error : exception { runtime_error(const string&); };
struct length_error : exception { length_error(const string&); };
}
"""
_AS_STD = "namespace std { using namespace ::cuda::std; }\n"

FOR_LIBRARIES = {
    "cub/cub.cuh": "".join(f"#include <cub/{start}{end}.cuh>\n" for start in _CUB for end in _CUB[start].split()),
    "iosfwd": _STREAMS,
    **dict.fromkeys(["iostream", "istream", "ostream", "sstream"], "#include <iosfwd>\n"),
    "exception": _EXCEPTIONS,
    **dict.fromkeys(["stdexcept", "string", "new"], "#include <exception>\n"),
    "iterator": f"#include <cuda/std/iterator>\n{_AS_STD}",
    "memory": f"#include <cuda/std/__memory_>\n{_AS_STD}",
}
