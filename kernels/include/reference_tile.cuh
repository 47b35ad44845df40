// The product that the GEMMs' references share, and that no kernel which they check uses.
#pragma once

namespace kc {

// A block of 16 x 16 threads computes 64 x 64 elements of A * B^T.
template <class Sum = float>
struct ReferenceTile {
    using i64 = long long;
    i64 m, n, top, left;
    Sum sums[4][4] = {};
    float squares[4][4] = {};

    // Tiles are numbered along their rows.
    __device__ ReferenceTile(i64 index, i64 m, i64 n) : m(m), n(n), top(index / ((n + 63) / 64) * 64), left(index % ((n + 63) / 64) * 64) {}

    // The thread's four rows and four columns.
    __device__ i64 row(int i) const { return top + 16 * i + threadIdx.y; }
    __device__ i64 column(int j) const { return left + 16 * j + threadIdx.x; }

    // a(row, k) and b(column, k) are asked only for elements that exist.
    template <class A, class B>
    __device__ void multiply(i64 depth, A a, B b) {
        __shared__ float a_tile[64][17], b_tile[64][17];
        const int x = threadIdx.x, y = threadIdx.y;
        for (i64 first = 0; first < depth; first += 16) {
            for (int i = y; i < 64; i += 16) {
                a_tile[i][x] = top + i < m && first + x < depth ? a(top + i, first + x) : 0;
                b_tile[i][x] = left + i < n && first + x < depth ? b(left + i, first + x) : 0;
            }
            __syncthreads();
            for (int step = 0; step < 16; ++step)
                for (int i = 0; i < 4; ++i)
                    for (int j = 0; j < 4; ++j) {
                        const Sum term = Sum(a_tile[16 * i + y][step]) * b_tile[16 * j + x][step];
                        sums[i][j] += term, squares[i][j] += term * term;
                    }
            __syncthreads();
        }
    }

    // body(row, column, the sum of the terms, the sum of their squares), for the thread's elements.
    template <class Body>
    __device__ void each(Body body) const {
#pragma unroll
        for (int i = 0; i < 4; ++i)
#pragma unroll
            for (int j = 0; j < 4; ++j)
                if (row(i) < m && column(j) < n) body(row(i), column(j), sums[i][j], squares[i][j]);
    }
};

}  // namespace kc
