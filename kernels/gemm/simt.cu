// D = A * B^T with no tensor cores and no demands on sizes, strides or alignment. It builds for CUDA and HIP.
#include "fused/epilogue.cuh"
#include "gemm/operand.cuh"
#include "scheduler.cuh"

using namespace kc;
using Element = dtype;

constexpr int SIDE = 16, THREADS = SIDE * SIDE, TILE_K = 16;

// One operand's ROWS rows of a tile. They pass through registers, so that the next are read while these are multiplied.
template <int ROWS, bool TRANSPOSED>
struct Operand {
    static constexpr int EACH = ROWS / SIDE, RUN = EACH < 4 ? EACH : 4;
    static constexpr int ROW_STEP = TRANSPOSED ? 0 : THREADS / TILE_K, K_STEP = TRANSPOSED ? THREADS / ROWS : 0;
    struct alignas(16) Tile {
        float values[TILE_K][ROWS + 4];  // the padding spreads a warp's writes over the banks
    };
    const Element* next;
    i64 pass_stride, tile_stride;
    int row, column, rows_left;
    float held[EACH];

    // Neighbouring threads read along the dense axis.
    KC_DEVICE Operand(const gemm::BatchedMatrix<const Element>& matrix, int batch_index, int first_row, int rows)
        : pass_stride(ROW_STEP * matrix.row_stride + K_STEP * matrix.column_stride), tile_stride(TILE_K * matrix.column_stride),
          row(TRANSPOSED ? threadIdx.x % ROWS : threadIdx.x / TILE_K), column(TRANSPOSED ? threadIdx.x / ROWS : threadIdx.x % TILE_K) {
        next = matrix.at(batch_index, first_row + row, column), rows_left = rows - first_row - row;
    }

    KC_DEVICE void read(int k_left) {
#pragma unroll
        for (int i = 0; i < EACH; ++i)
            held[i] = i * ROW_STEP < rows_left && column + i * K_STEP < k_left ? to_float(next[i * pass_stride]) : 0;
        next += tile_stride;
    }

    template <class AnyTile>
    KC_DEVICE void write(AnyTile& tile, int first_row = 0) const {
#pragma unroll
        for (int i = 0; i < EACH; ++i) tile.values[column + i * K_STEP][first_row + row + i * ROW_STEP] = held[i];
    }

    // A thread multiplies runs of adjacent rows, each of which is one read of shared memory.
    static KC_DEVICE int row_of(int thread, int i) { return (i / RUN * SIDE + thread) * RUN + i % RUN; }
};

// The same for a stacked weight. The tile, and each thread's share of it, has the gate's rows and then the same rows of the up.
template <int ROWS, bool TRANSPOSED>
struct StackedOperand {
    using Half = Operand<ROWS / 2, TRANSPOSED>;
    using Tile = typename Operand<ROWS, TRANSPOSED>::Tile;
    static constexpr int EACH = 2 * Half::EACH;
    Half gate, up;

    KC_DEVICE StackedOperand(const gemm::BatchedMatrix<const Element>& matrix, int batch_index, int first_row, int rows)
        : gate(matrix, batch_index, first_row / 2, rows / 2), up(matrix, batch_index, rows / 2 + first_row / 2, rows) {}

    KC_DEVICE void read(int k_left) { gate.read(k_left), up.read(k_left); }
    KC_DEVICE void write(Tile& tile) const { gate.write(tile), up.write(tile, ROWS / 2); }
    static KC_DEVICE int row_of(int thread, int i) { return i / Half::EACH * (ROWS / 2) + Half::row_of(thread, i % Half::EACH); }
};

using fused::HALVES;
using A = Operand<TILE_M, gemm::A_TRANSPOSED>;
using B = conditional_t<HALVES == 2, StackedOperand<TILE_N, gemm::B_TRANSPOSED>, Operand<TILE_N, gemm::B_TRANSPOSED>>;

extern "C" __global__ void __launch_bounds__(THREADS, 2)
gemm_simt(gemm::BatchedMatrix<const Element> a, gemm::BatchedMatrix<const Element> b, gemm::BatchedMatrix<Element> d,
          int m, int n, int k KC_AND_EPILOGUE) {
    __shared__ A::Tile a_tiles[2];
    __shared__ B::Tile b_tiles[2];
    const Raster<TILE_M, TILE_N> raster(m, n, true);
    const TileIndex tile = raster[blockIdx.x % raster.count()];
    const int batch_index = blockIdx.x / raster.count(), first_row = tile.m * TILE_M, first_column = tile.n * TILE_N;
    const int y = threadIdx.x / SIDE, x = threadIdx.x % SIDE;
    A a_rows(a, batch_index, first_row, m);
    B b_rows(b, batch_index, first_column, n);

    float acc[A::EACH][B::EACH] = {};
    a_rows.read(k), b_rows.read(k);
    for (int left = k, side = 0; left > 0; left -= TILE_K, side ^= 1) {
        a_rows.write(a_tiles[side]), b_rows.write(b_tiles[side]);
        __syncthreads();
        a_rows.read(left - TILE_K), b_rows.read(left - TILE_K);
#pragma unroll
        for (int step = 0; step < TILE_K; ++step)
#pragma unroll
            for (int i = 0; i < A::EACH; ++i)
#pragma unroll
                for (int j = 0; j < B::EACH; ++j)
                    acc[i][j] += a_tiles[side].values[step][A::row_of(y, i)] * b_tiles[side].values[step][B::row_of(x, j)];
    }
#pragma unroll
    for (int i = 0; i < A::EACH; ++i)
#pragma unroll
        for (int j = 0; j < B::EACH / HALVES; ++j) {
            const int row = first_row + A::row_of(y, i), column = first_column / HALVES + B::row_of(x, j);
            const float value = KC_EPILOGUE.element(fused::sums(acc[i] + j, B::EACH / 2), row, column, batch_index);
            if (KC_EPILOGUE.FIRST_IS_D && row < m && column < n / HALVES) *d.at(batch_index, row, column) = from_float<Element>(value);
        }
}
