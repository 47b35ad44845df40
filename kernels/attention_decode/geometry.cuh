// How a block divides its work and its shared memory.
//
// A block has HEADS KV heads, and for each of them up to ROWS query rows. A row is one query head of one query token.
// WAYS warps share a head: in each step, each of them takes the next TILE tokens.
#pragma once
#include "arguments.cuh"
#include "shared.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int WAYS = WARPS / HEADS;
constexpr int STEP_TOKENS = WAYS * TILE;
constexpr int OCTETS = ROWS / 8;  // an mma has 8 query rows, as its columns
constexpr bool NARROW = sizeof(Stored) == 1;

// In shared memory a token is padded to whole columns of SWIZZLE bytes. No result depends on the padding.
constexpr int COLUMN_ELEMENTS = NARROW && HEAD > 64 ? 128 : 64, COLUMNS = (HEAD + COLUMN_ELEMENTS - 1) / COLUMN_ELEMENTS;
constexpr int PADDED_HEAD = COLUMNS * COLUMN_ELEMENTS, SWIZZLE = COLUMN_ELEMENTS * sizeof(Stored);

// Every warp has a ring of its own, so the main loop has no block barrier. A stage is a tile of K, then one of V.
constexpr int TOKEN_BYTES = HEAD * sizeof(Stored), TILE_BYTES = TILE * COLUMNS * SWIZZLE, STAGE_BYTES = 2 * TILE_BYTES;

// After the rings come each warp's softmax statistics for 8 rows, then its barriers, and then either a cluster's partial
// results or the pages of single tokens.
constexpr int STATISTICS_OFFSET = WARPS * STAGES * STAGE_BYTES;
constexpr int BARRIER_OFFSET = STATISTICS_OFFSET + WARPS * 64;
constexpr int PARTS_OFFSET = BARRIER_OFFSET + WARPS * 64, PAGES_OFFSET = PARTS_OFFSET;

KC_STATIC_ASSERT(WARPS % HEADS == 0 && WAYS > 1 && TILE % 16 == 0 && ROWS % 8 == 0 && STAGES <= 8,
                 "the block cannot be divided so");

KC_DEVICE u32 stage_address(int warp, int stage) { return shared_base() + (warp * STAGES + stage) * STAGE_BYTES; }

// Returns where a byte of a token lies in a tile: in columns of SWIZZLE bytes, as TMA writes them.
KC_DEVICE u32 tile_offset(int token, int byte) {
    return byte / SWIZZLE * (TILE * SWIZZLE) + swizzle<SWIZZLE>(token * SWIZZLE + byte % SWIZZLE);
}

template <class T>
KC_DEVICE T* in_shared(u32 address) {
    return static_cast<T*>(__cvta_shared_to_generic(address));
}

// The grid is KV heads by splits by blocks of rows. The blocks of one split run side by side over the same tokens, so
// between them they read whole pages at a time.
KC_DEVICE int kv_head_of(int warp) { return blockIdx.x * HEADS + warp % HEADS; }
