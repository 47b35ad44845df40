using c64 = float2;
using c128 = double2;

// Squares the elements that the mask selects. A fault spoils the last element: 1 conjugates it, 2 leaves its bool
// unwritten, and 3 leaves the element itself unwritten.
template <class Complex>
__global__ void squares(Complex* y, bool* positive, const Complex* x, const bool* mask, int n, int fault) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    if (i != n - 1) fault = 0;
    const Complex z = x[i];
    Complex result = z;
    if (mask[i]) result.x = z.x * z.x - z.y * z.y, result.y = 2 * z.x * z.y;
    if (fault == 1) result.y = -result.y;
    if (fault != 2) positive[i] = z.x > 0;
    if (fault != 3) y[i] = result;
}
