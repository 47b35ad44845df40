// Accumulators to a 16-bit matrix in global memory, through stmatrix and TMA.
#pragma once
#include "../numeric.cuh"
#include "../shared.cuh"
#include "tma.cuh"

namespace kc {

// Each warp stores its own 16 accumulator rows, a chunk of columns at a time, through buffers of its own. So the
// warps never wait for each other, and one chunk is converted while the last is on its way.
//
// The tensor map's box is 16 x CHUNK with a swizzle of 2 * CHUNK bytes. If TRANSPOSED, the accumulators' rows are the
// matrix's columns, and the box is CHUNK x 16 with a swizzle of 32.
template <class T, int COLUMNS, bool TRANSPOSED, int BUFFERS = 2>
struct WarpStore {
    static constexpr int CHUNK = COLUMNS % 64 == 0 ? 64 : COLUMNS % 32 == 0 ? 32 : COLUMNS % 16 == 0 ? 16 : 8;
    static constexpr int BUFFER_BYTES = 16 * CHUNK * 2, BYTES_PER_WARP = BUFFERS * BUFFER_BYTES;
    static constexpr int WIDTH = TRANSPOSED ? 32 : 2 * CHUNK;
    KC_STATIC_ASSERT(WIDTH >= 32, "an untransposed tile must be a multiple of 16 columns wide");
    const TensorMap& map;
    u32 buffers;
    u32 which = 0;

    // `row` and `column` are those of the warp's first accumulator, in the accumulators' own orientation.
    template <class... Layer>
    KC_DEVICE void operator()(const float (&acc)[COLUMNS / 2], int row, int column, Layer... layer) {
        const int lane = lane_id();
#pragma unroll
        for (int first = 0; first < COLUMNS; first += CHUNK) {
            const u32 buffer = buffers + which * BUFFER_BYTES;
            which = BUFFERS == 2 ? which ^ 1 : (which + 1) % BUFFERS;
            if (lane == 0) wait_for_store_reads<BUFFERS - 1>();
            __syncwarp();
#pragma unroll
            for (int j = 0; j < CHUNK; j += 16) {
                // Lane l addresses row l % 8 of the 8x8 matrix l / 8. The matrices go down the 16 rows, then right.
                const int down = lane / 8 % 2 * 8, right = j + (CHUNK > 8 ? lane / 16 * 8 : 0);
                const u32 offset = TRANSPOSED ? (right + lane % 8) * WIDTH + down * 2 : (down + lane % 8) * WIDTH + right * 2;
                store_matrices(buffer + swizzle<WIDTH>(offset), acc + (first + j) / 2);
            }
            fence_async_proxy();
            __syncwarp();
            if (lane == 0) map.store(buffer, TRANSPOSED ? column + first : row, TRANSPOSED ? row : column + first, layer...);
        }
    }

    // Before the block exits, since its shared memory goes with it.
    KC_DEVICE void drain() const {
        if (lane_id() == 0) wait_for_store_reads<0>();
    }

    static KC_DEVICE void store_matrices(u32 address, const float* v) {
        const u32 a = pack<T>(v[0], v[1]), b = pack<T>(v[2], v[3]);
        if constexpr (CHUNK == 8) {
            asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(a), "r"(b) : "memory");
        } else {
            const u32 c = pack<T>(v[4], v[5]), d = pack<T>(v[6], v[7]);
            if constexpr (TRANSPOSED)
                asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                             ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
            else
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                             ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
        }
    }
};

// The same store without TMA, for a warp whose rows reach past `m` into memory that belongs to another tile.
template <class T, bool TRANSPOSED, int COUNT>
KC_DEVICE void store_clipped(const float (&acc)[COUNT], int row, int column, T* matrix, i64 stride, int m, int n) {
    row += lane_id() / 4, column += lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < COUNT; i += TRANSPOSED ? 1 : 2) {
        const int down = row + i / 2 % 2 * 8, right = column + i / 4 * 8 + i % 2;
        if constexpr (TRANSPOSED) {
            if (right < m && down < n) matrix[right * stride + down] = from_float<T>(acc[i]);
        } else {
            if (down < m && right < n) *reinterpret_cast<u32*>(matrix + down * stride + right) = pack<T>(acc[i], acc[i + 1]);
        }
    }
}

}  // namespace kc
