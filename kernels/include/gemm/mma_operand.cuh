// One operand of the mma GEMM, which is copied from global memory into a stage, and from there into a warp's fragments.
#pragma once
#include "../shared.cuh"
#include "../sm80/cp_async.cuh"
#include "../sm80/mma.cuh"
#include "operand.cuh"

namespace kc::gemm {

// A stage holds ROWS rows by TILE_K as swizzled lines along the dense axis. A line is at most 128 bytes, so a transposed
// tile may be several boxes side by side, each with a line for every K.
template <class T, int ROWS, int TILE_K, bool TRANSPOSED, int THREADS>
struct MmaOperand {
    static constexpr int SIZE = sizeof(T), BYTES = ROWS * TILE_K * SIZE, VECTOR = 16 / SIZE;
    static constexpr int WIDTH = !TRANSPOSED ? TILE_K * SIZE : ROWS * SIZE < 128 ? ROWS * SIZE : 128;
    static constexpr int LINES = TRANSPOSED ? TILE_K : ROWS, ALONG = (TRANSPOSED ? ROWS : TILE_K) / VECTOR;
    static constexpr int LINES_PER_PASS = THREADS / ALONG;
    const T* first;
    i64 line_stride;
    int line, along, rows_left;

    // A thread copies the same 16 bytes of every LINES_PER_PASS-th line.
    KC_DEVICE MmaOperand(const BatchedMatrix<const T>& matrix, int batch_index, int first_row, int rows)
        : line_stride(TRANSPOSED ? matrix.column_stride : matrix.row_stride), line(threadIdx.x / ALONG),
          along(threadIdx.x % ALONG * VECTOR), rows_left(rows - first_row - (TRANSPOSED ? along : line)) {
        first = matrix.at(batch_index, first_row, 0) + line * line_stride + along;
    }

    // Copies every `parts`-th pass, so that the copies can be spread among the mma instructions.
    KC_DEVICE void copy(u32 tile, int k_begin, int k_end, int part, int parts) const {
        const T* source = first + (TRANSPOSED ? k_begin * line_stride : k_begin);
#pragma unroll
        for (int skip = part * LINES_PER_PASS; skip < LINES; skip += parts * LINES_PER_PASS) {
            const bool valid = TRANSPOSED ? rows_left > 0 && k_begin + line + skip < k_end : skip < rows_left && k_begin + along < k_end;
            const u32 place = LINES_PER_PASS % 8 == 0 ? offset(line, along) + skip * WIDTH : offset(line + skip, along);
            if (LINES % LINES_PER_PASS == 0 || line + skip < LINES) copy_async(tile + place, source + skip * line_stride, valid);
        }
    }

    // Reads 16 rows by 32 bytes of K for each fragment, as four 8 x 16-byte matrices. Those of A go down and then along K,
    // and those of B the other way round.
    template <bool IS_A, int COUNT>
    static KC_DEVICE void read(u32 (&fragments)[COUNT][4], u32 tile, int first_row, int step) {
        const int lane = lane_id();
        const auto row_of = [&](int matrix) { return first_row + (IS_A ? matrix % 2 : matrix / 2) * 8; };
        const auto k_of = [&](int matrix) { return (2 * step + (IS_A ? matrix / 2 : matrix % 2)) * VECTOR; };
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            if constexpr (!TRANSPOSED) {
                load_matrices(fragments[i], tile + offset(row_of(lane / 8) + lane % 8, k_of(lane / 8)) + 16 * i * WIDTH);
            } else if constexpr (SIZE == 2) {
                load_transposed_matrices(fragments[i], tile + offset(k_of(lane / 8) + lane % 8, row_of(lane / 8) + 16 * i));
            } else {
#pragma unroll
                for (int j = 0; j < 4; ++j)
                    fragments[i][j] = __float_as_uint(load_shared_float(tile + offset(k_of(j) + lane % 4, row_of(j) + 16 * i + lane / 4)));
            }
            if constexpr (SIZE == 4) round_to_tf32(fragments[i]);
        }
    }

    static KC_DEVICE u32 offset(u32 line, u32 along) {
        return along * SIZE / WIDTH * (LINES * WIDTH) + swizzle<WIDTH>(line * WIDTH + along * SIZE % WIDTH);
    }
};

// This or an FfmaOperand, for a weight with two halves. A stage has a tile of each, and the first half of a warp's fragments are the gate's.
// Positions count the rows of both.
template <class T, class Half>
struct StackedOperand {
    static constexpr int BYTES = 2 * Half::BYTES;
    Half gate, up;

    KC_DEVICE StackedOperand(const BatchedMatrix<const T>& matrix, int batch_index, int first_row, int rows)
        : gate(matrix, batch_index, first_row / 2, rows / 2), up(matrix, batch_index, rows / 2 + first_row / 2, rows) {}

    KC_DEVICE void copy(u32 tile, int k_begin, int k_end, int part, int parts) const {
        gate.copy(tile, k_begin, k_end, part, parts), up.copy(tile + Half::BYTES, k_begin, k_end, part, parts);
    }

    template <bool IS_A, int COUNT>
    static KC_DEVICE void read(u32 (&fragments)[COUNT][4], u32 tile, int first_row, int step) {
        auto& halves = reinterpret_cast<u32 (&)[2][COUNT / 2][4]>(fragments);
#pragma unroll
        for (int half = 0; half < 2; ++half) Half::template read<IS_A>(halves[half], tile + half * Half::BYTES, first_row / 2, step);
    }

    template <int COUNT>
    static KC_DEVICE void read_floats(float (&values)[COUNT], u32 tile, int first_row, int lane, int k) {
        auto& halves = reinterpret_cast<float (&)[2][COUNT / 2]>(values);
#pragma unroll
        for (int half = 0; half < 2; ++half) Half::read_floats(halves[half], tile + half * Half::BYTES, first_row / 2, lane, k);
    }
};

}  // namespace kc::gemm
