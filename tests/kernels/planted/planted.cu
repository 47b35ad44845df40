enum class Fault { wrong, unwritten, before, after, input, trap, spin, syntax, registers, none };

template <Fault>
struct Traits {};

template <Fault FAULT>
__global__ void planted(float* y, float* x, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float value = 2 * x[i];
    if constexpr (FAULT == Fault::syntax) value += Traits<FAULT>::no_such_member;
    if constexpr (FAULT == Fault::registers) {
        float held[100];
#pragma unroll
        for (int j = 0; j < 100; ++j) held[j] = static_cast<volatile float*>(x)[j];
#pragma unroll
        for (int j = 0; j < 100; ++j) static_cast<volatile float*>(y)[j] = held[99 - j];
    }
    if (FAULT == Fault::none) __nanosleep(2000);
    if (i == n / 2) {
        if (FAULT == Fault::wrong) value = nextafterf(value, 1e9f);
        if (FAULT == Fault::unwritten) return;
        if (FAULT == Fault::before) y[-1] = 0;
        if (FAULT == Fault::after) y[n] = x[n];
        if (FAULT == Fault::input) x[i] = 0;
        if (FAULT == Fault::trap) __trap();
        while (FAULT == Fault::spin) __nanosleep(1000);
    }
    y[i] = value;
}
