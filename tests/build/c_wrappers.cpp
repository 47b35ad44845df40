// These functions let test_header_calls.py call a bundle's header through ctypes. Each returns the status's message.
#define KERNELCTL_IMPLEMENTATION
#include "kernelctl.h"

using Int = std::int64_t;

extern "C" const char* preload() { return kernelctl::preload().message; }

extern "C" const char* row_sums(Int m, const float* x, const float* weights, float* sums, void* workspace, CUstream stream) {
    kernelctl::row_sums_args args;
    args.m = m, args.x = x, args.weights = weights, args.sums = sums;
    return kernelctl::row_sums(args, stream, {workspace, 1 << 20}).message;
}

// Each view is an address and two strides.
static kernelctl::transpose_args views(Int m, Int n, const Int* x, const Int* y, const Int* other) {
    kernelctl::transpose_args args;
    args.m = m, args.n = n;
    args.x = reinterpret_cast<float*>(x[0]), args.x_stride0 = x[1], args.x_stride1 = x[2];
    args.y = reinterpret_cast<float*>(y[0]), args.y_stride0 = y[1], args.y_stride1 = y[2];
    args.other = reinterpret_cast<std::uint8_t*>(other[0]), args.other_stride0 = other[1], args.other_stride1 = other[2];
    return args;
}

extern "C" const char* transpose(Int m, Int n, const Int* x, const Int* y, const Int* other, CUstream stream, Int sms) {
    kernelctl::Options options;
    options.sms = int(sms);
    return kernelctl::transpose(views(m, n, x, y, other), stream, options).message;
}

extern "C" const char* transpose_config(CUstream stream) {
    kernelctl::transpose_args args;
    kernelctl::Options options;
    kernelctl::Selection selection;
    args.m = args.n = 64, options.query_stream = stream;
    const kernelctl::Status status = kernelctl::transpose_select(args, selection, options);
    return status.ok() ? selection.config : status.message;
}
