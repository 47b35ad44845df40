// The Hopper GEMMs' tunables, and the shape of a block that follows from them. The dense, FP8 and grouped GEMMs all
// define these macros: dtype, TILE_M, TILE_N, TILE_K, STAGES, SWAP, PINGPONG, CLUSTER_M, CLUSTER_N and STORE_BUFFERS.
#pragma once
#include "../sm90/cluster_reduce.cuh"
#include "../sm90/pipeline.cuh"
#include "../sm90/store.cuh"
#include "../sm90/wgmma.cuh"

namespace kc::gemm {

using Input = dtype;
constexpr bool SCALED = is_same<Input, e4m3>;
#ifdef dtype_f16
using Output = f16;
#else
using Output = bf16;
#endif

// wgmma has 64 rows and any multiple of 8 columns. SWAP computes D^T = B * A^T, so that a small M is the columns.
constexpr int ROWS = SWAP ? TILE_N : TILE_M, COLUMNS = SWAP ? TILE_M : TILE_N;
// Two consumers either share a tile's rows or, with PINGPONG, take whole tiles in turn.
constexpr int CONSUMERS = PINGPONG || ROWS > WGMMA_ROWS ? 2 : 1;
constexpr int TEAM_WARPS = 4 * (PINGPONG ? 1 : CONSUMERS);
constexpr int SLABS = ROWS / (16 * TEAM_WARPS);  // of 64 rows, per warpgroup
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int BLOCKS = CLUSTER_M * CLUSTER_N;
constexpr int BOX_K = 128 / sizeof(Input), BOXES = TILE_K / BOX_K;
KC_STATIC_ASSERT(SLABS * COLUMNS <= 256, "a thread would have more than 128 accumulators");

// FP8 has a scale for each row of A and each 128 rows of B. A tile starts on a multiple of GRANULE rows of B, so each
// granule of it has one scale.
constexpr int SCALE_BLOCK = 128;
constexpr int GRANULE = (TILE_N & -TILE_N) < SCALE_BLOCK ? TILE_N & -TILE_N : SCALE_BLOCK, GRANULES = TILE_N / GRANULE;
constexpr int SCALE_BYTES = SCALED ? 4 * (TILE_M + 16) : 0;

using Accumulators = float[SLABS][COLUMNS / 2];
using TileA = SharedTile<TILE_M, CLUSTER_N>;
using TileB = SharedTile<TILE_N, CLUSTER_M>;
using Ring = Pipeline<STAGES, BLOCKS>;
using Store = WarpStore<Output, COLUMNS, SWAP, STORE_BUFFERS>;
using Reduction = ClusterReduction<TEAM_WARPS>;

// Shared memory has the stages, the store buffers, the stages' scales, then the barriers. A stage has a box of A and one
// of B for each 128 bytes of K.
constexpr int BOX_BYTES = TileA::BYTES + TileB::BYTES, STAGE_BYTES = BOXES * BOX_BYTES;
constexpr int STORE_OFFSET = STAGES * STAGE_BYTES;
constexpr int SCALE_OFFSET = STORE_OFFSET + 4 * CONSUMERS * Store::BYTES_PER_WARP;
constexpr int RING_OFFSET = SCALE_OFFSET + STAGES * SCALE_BYTES;
constexpr int REDUCTION_OFFSET = RING_OFFSET + Ring::BYTES;
constexpr int SHARED_BYTES = REDUCTION_OFFSET + Reduction::BARRIER_BYTES;

// A stage's operands, for the warpgroup whose rows begin at `first_row`.
struct Operands {
    Descriptor rows, columns;

    KC_DEVICE Operands(u32 stage, int first_row)
        : rows(shared_base() + stage * STAGE_BYTES + (SWAP ? TileA::BYTES : 0) + first_row * 128),
          columns(shared_base() + stage * STAGE_BYTES + (SWAP ? 0 : TileA::BYTES)) {}
};

}  // namespace kc::gemm
