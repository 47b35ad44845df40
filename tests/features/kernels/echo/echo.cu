#include <cuda_bf16.h>
#include <cuda_fp16.h>

struct Params {
    signed char tag;
    int4 four;
    __half2 halves;
    double2 pair;
};

// Writes each of its arguments as a double.
extern "C" __global__ void echo(double* y, signed char a, unsigned char b, short c, unsigned short d, __half e,
                                __nv_bfloat16 f, bool g, unsigned long long h, dim3 i, float2 j, Params p) {
    const auto put = [&](auto... values) { ((*y++ = double(values)), ...); };
    put(a, b, c, d, __half2float(e), __bfloat162float(f), g, h, i.x, i.y, i.z, j.x, j.y);
    put(p.tag, p.four.x, p.four.y, p.four.z, p.four.w, __low2float(p.halves), __high2float(p.halves), p.pair.x, p.pair.y);
}
