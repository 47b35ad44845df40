// Stores accumulators to a matrix in global memory, through shared memory and TMA.
#pragma once
#include "../numeric.cuh"
#include "../shared.cuh"
#include "tma.cuh"

namespace kc {

// Each warp stores its own 16 accumulator rows, a chunk of columns at a time, through buffers of its own. So the
// warps never wait for each other, and one chunk is converted while the last is on its way.
//
// The tensor map's box is 16 x CHUNK. If TRANSPOSED, the accumulators' rows are the matrix's columns, and the box is
// CHUNK x 16. The swizzle is as wide as the box.
template <class T, int COLUMNS, bool TRANSPOSED, int BUFFERS = 2>
struct WarpStore {
    static constexpr int SIZE = sizeof(T), CHUNK = (COLUMNS & -COLUMNS) < 128 / SIZE ? COLUMNS & -COLUMNS : 128 / SIZE;
    static constexpr int BUFFER_BYTES = 16 * CHUNK * SIZE, BYTES_PER_WARP = BUFFERS * BUFFER_BYTES;
    static constexpr int WIDTH = (TRANSPOSED ? 16 : CHUNK) * SIZE;
    KC_STATIC_ASSERT(WIDTH >= 32, "an untransposed tile must be a multiple of 16 columns wide");
    const TensorMap& map;
    u32 buffers;
    u32 which = 0;

    // A thread's accumulators of one chunk, converted.
    struct Chunk {
        u32 words[CHUNK * SIZE / 8];

        Chunk() = default;
        KC_DEVICE explicit Chunk(const float* acc) {
#pragma unroll
            for (int i = 0; i < CHUNK * SIZE / 8; ++i) {
                if constexpr (SIZE == 4)
                    words[i] = __float_as_uint(acc[i]);
                else
                    words[i] = pack<T>(acc[2 * i], acc[2 * i + 1]);
            }
        }
    };

    // `row` and `column` are those of the chunk's first accumulator, in the accumulators' own orientation.
    KC_DEVICE void operator()(const Chunk& chunk, int row, int column, int batch_index) {
        const int lane = lane_id();
        const u32 buffer = buffers + which * BUFFER_BYTES;
        const auto address = [&](int down, int right) {
            return buffer + swizzle<WIDTH>(TRANSPOSED ? right * WIDTH + down * SIZE : down * WIDTH + right * SIZE);
        };
        which = BUFFERS == 2 ? which ^ 1 : (which + 1) % BUFFERS;
        if (lane == 0) wait_for_store_reads<BUFFERS - 1>();
        __syncwarp();
        if constexpr (SIZE == 4) {
#pragma unroll
            for (int i = 0; i < CHUNK / 2; ++i)
                store_shared_float(address(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2), __uint_as_float(chunk.words[i]));
        } else {
#pragma unroll
            for (int j = 0; j < CHUNK; j += 16) {
                // Lane l addresses row l % 8 of the 8x8 matrix l / 8. The matrices go down the 16 rows, then right.
                const int down = lane / 8 % 2 * 8, right = j + (CHUNK > 8 ? lane / 16 * 8 : 0);
                store_matrices(TRANSPOSED ? address(down, right + lane % 8) : address(down + lane % 8, right), chunk.words + j / 4);
            }
        }
        fence_async_proxy();
        __syncwarp();
        if (lane == 0) map.store(buffer, TRANSPOSED ? column : row, TRANSPOSED ? row : column, batch_index);
    }

    // Waits until TMA has read the buffers. Call it before the block exits, which frees its shared memory.
    KC_DEVICE void drain() const {
        if (lane_id() == 0) wait_for_store_reads<0>();
    }

    static KC_DEVICE void store_matrices(u32 address, const u32* words) {
        const u32 a = words[0], b = words[1];
        if constexpr (CHUNK == 8) {
            asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(a), "r"(b) : "memory");
        } else {
            const u32 c = words[2], d = words[3];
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
            if (down < m && right < n) store_pair(matrix + down * stride + right, acc[i], acc[i + 1]);
        }
    }
}

}  // namespace kc
