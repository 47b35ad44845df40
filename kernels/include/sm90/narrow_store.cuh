// Stores accumulators to 8 columns of a matrix in global memory, which is fewer than a WarpStore can.
#pragma once
#include "store.cuh"

namespace kc {

// It is used as a WarpStore is. A chunk is 8 columns of a warp's 16 accumulator rows. If TRANSPOSED, it is up to 128 bytes'
// worth of the columns of its first 8 rows. The tensor map's box is ROWS x 8, with no swizzle.
template <class T, int COLUMNS, bool TRANSPOSED, int BUFFERS>
struct NarrowStore {
    static constexpr int SIZE = sizeof(T), CHUNK = TRANSPOSED ? WarpStore<T, COLUMNS, true>::CHUNK : 8, ROWS = TRANSPOSED ? CHUNK : 16;
    static constexpr int BUFFER_BYTES = ROWS * 8 * SIZE, BYTES_PER_WARP = BUFFERS * BUFFER_BYTES;
    const TensorMap& map;
    u32 buffers;
    u32 which = 0;

    // A thread's two values of each 8 x 8 block.
    struct Chunk {
        float2 pairs[ROWS / 8];

        Chunk() = default;
        KC_DEVICE explicit Chunk(const float* acc) {
#pragma unroll
            for (int i = 0; i < ROWS / 8; ++i, acc += TRANSPOSED ? 4 : 2) pairs[i] = {acc[0], acc[1]};
        }
    };

    KC_DEVICE void operator()(const Chunk& chunk, int row, int column, int batch_index) {
        const u32 buffer = buffers + which * BUFFER_BYTES;
        which = (which + 1) % BUFFERS;
        if (lane_id() == 0) wait_for_store_reads<BUFFERS - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < ROWS / 8; ++i) store_block(buffer + i * 64 * SIZE, chunk.pairs[i]);
        fence_async_proxy();
        __syncwarp();
        if (lane_id() == 0) map.store(buffer, TRANSPOSED ? column : row, TRANSPOSED ? row : column, batch_index);
    }

    KC_DEVICE void drain() const {
        if (lane_id() == 0) wait_for_store_reads<0>();
    }

    static KC_DEVICE void store_block(u32 block, float2 pair) {
        const int lane = lane_id();
        if constexpr (SIZE == 4) {
            const u32 first = block + 4 * (TRANSPOSED ? lane % 4 * 16 + lane / 4 : 2 * lane);
            store_shared_float(first, pair.x), store_shared_float(first + (TRANSPOSED ? 32 : 4), pair.y);
        } else if constexpr (TRANSPOSED) {
            asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(block + lane % 8 * 16), "r"(pack<T>(pair.x, pair.y)) : "memory");
        } else {
            store_shared_float(block + 4 * lane, __uint_as_float(pack<T>(pair.x, pair.y)));
        }
    }
};

}  // namespace kc
