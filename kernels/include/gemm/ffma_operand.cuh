// One fp32 operand of the GEMM on the CUDA cores, which is copied from global memory into a stage, and from there into a lane's registers.
#pragma once
#include "../shared.cuh"
#include "../sm80/cp_async.cuh"
#include "operand.cuh"

namespace kc::gemm {

// A stage has a line for each K, so that one read gives several rows' values. Those then lie in alternate register banks,
// and no FMA need read one bank twice. Copies of one word transpose the tile on its way in.
//
// A lane has the rows that mma would give it: RUN adjacent ones of every 8. Within each GROUP of rows, a line has the
// first lane's, then the second's, and so on. A run is reversed, which puts each of its values in another bank than its sums.
template <int ROWS, int TILE_K, bool TRANSPOSED, int THREADS, int RUN, int GROUP>
struct FfmaOperand {
    enum { PITCH = ROWS + 4, BYTES = 4 * TILE_K * PITCH };  // the padding spreads a warp's copies over the banks
    enum { VECTOR = GROUP / 8 * RUN, REVERSE = RUN - 1 };
    // The threads cover ACROSS places of DOWN lines at a time, with neighbours along the dense axis.
    enum { ACROSS = ROWS < THREADS / 8 ? ROWS : THREADS / 8, DOWN = THREADS / ACROSS };
    const float* first;
    i64 k_stride;
    int line, place;
    u32 row_offsets[ROWS / ACROSS];  // rows past the end repeat the last, so that they need no test

    KC_DEVICE FfmaOperand(const BatchedMatrix<const float>& matrix, int batch_index, int first_row, int rows)
        : k_stride(TRANSPOSED ? matrix.column_stride : 1), line(TRANSPOSED ? threadIdx.x / ACROSS : threadIdx.x % DOWN),
          place(TRANSPOSED ? threadIdx.x % ACROSS : threadIdx.x / DOWN) {
        first = matrix.at(batch_index, first_row, line);
#pragma unroll
        for (int i = 0; i < ROWS / ACROSS; ++i) row_offsets[i] = min(row_at(place + i * ACROSS), rows - first_row - 1) * matrix.row_stride;
    }

    static KC_DEVICE int row_at(int place) {
        return place / GROUP * GROUP + place % VECTOR / RUN * 8 + place % GROUP / VECTOR * RUN + (place % RUN ^ REVERSE);
    }

    // All the copies are in part 0, since each that follows a read of shared memory costs three more instructions.
    KC_DEVICE void copy(u32 tile, int k_begin, int k_end, int part, int) const {
        if (part != 0) return;
        const u32 corner = tile + 4 * (line * PITCH + place);
        const float* lines = first + k_begin * k_stride;
        asm volatile("" : "+l"(lines));  // or the compiler would work out each address from the start
#pragma unroll
        for (int i = 0; i < ROWS / ACROSS; ++i)
#pragma unroll
            for (int down = 0; down < TILE_K; down += DOWN) {
                const float* source = lines + down * k_stride + row_offsets[i];
                if (TILE_K % DOWN == 0 || line + down < TILE_K)
                    copy_word_async(corner + 4 * (down * PITCH + i * ACROSS), source, k_begin + line + down < k_end);
            }
    }

    // Reads one K of a lane's rows. `lane` counts the lanes that have different rows, and `first_row` is the warp's.
    template <int COUNT>
    static KC_DEVICE void read_floats(float (&values)[COUNT], u32 tile, int first_row, int lane, int k) {
        const u32 own = 4 * (first_row + lane * VECTOR);
#pragma unroll
        for (int i = 0; i < COUNT; i += VECTOR) {
            const u32 address = tile + own + 4 * (k * PITCH + i / VECTOR * GROUP);
            const auto read = [&] { if constexpr (VECTOR == 4) return load_shared_float4(address); else return load_shared_float2(address); }();
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) values[i + (j ^ REVERSE)] = (&read.x)[j];
        }
    }
};

}  // namespace kc::gemm
