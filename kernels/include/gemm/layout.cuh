// The Hopper GEMMs' tunables, and the shape of a block that follows from them. The dense, FP8 and grouped GEMMs all
// define these macros: dtype, TILE_M, TILE_N, STAGES, SWAP, PINGPONG, CLUSTER_M, CLUSTER_N and STORE_BUFFERS.
#pragma once
#include "../fused/halves.cuh"
#include "../sm90/clipped_tile.cuh"
#include "../sm90/narrow_store.cuh"
#include "../sm90/partial_sums.cuh"
#include "../sm90/pipeline.cuh"
#include "../sm90/stacked_tile.cuh"
#include "../sm90/store.cuh"
#include "../sm90/wgmma.cuh"
#include "operand.cuh"
#include "row_scales.cuh"

namespace kc::gemm {

// The W8A8 GEMM also defines q_dtype, the type of its operands, and zero_points. Its dtype is that of D.
#ifdef q_dtype
using Input = q_dtype;
using Output = dtype;
using Sum = conditional_t<is_same<Input, i8>, int, float>;
enum : bool { W8A8 = true, SCALED = false, PROMOTED = is_same<Input, e4m3>, HAS_ZERO_POINTS = zero_points };
#else
using Input = dtype;
constexpr bool SCALED = is_same<Input, e4m3>;  // in blocks along K
using Output = conditional_t<SCALED, bf16, Input>;
using Sum = float;
enum : bool { W8A8 = false, PROMOTED = false, HAS_ZERO_POINTS = false };
#endif

// wgmma has 64 rows and any multiple of 8 columns. SWAP computes D^T = B * A^T, so that a small M is the columns.
constexpr int ROWS = SWAP ? TILE_N : TILE_M, COLUMNS = SWAP ? TILE_M : TILE_N;
// Two consumers either share a tile's rows or, with PINGPONG, take whole tiles in turn.
constexpr int CONSUMERS = PINGPONG || ROWS > WGMMA_ROWS ? 2 : 1;
constexpr int TEAM_WARPS = 4 * (PINGPONG ? 1 : CONSUMERS);
constexpr int SLABS = ROWS / (16 * TEAM_WARPS);  // of 64 rows, per warpgroup
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int BLOCKS = CLUSTER_M * CLUSTER_N;
constexpr int TILE_K = 128 / sizeof(Input), STEPS = 128 / WGMMA_K_BYTES;
KC_STATIC_ASSERT(SLABS * COLUMNS <= (SCALED || W8A8 ? 256 : 320), "a thread would have too many accumulators");

// With SLICED, the tiles of a last wave that would leave most SMs idle are cut along N, and the slices are shared out.
// It is for grouped GEMMs: where the host knows the sizes, a narrower tile does better.
#ifndef SLICED
#define SLICED 0
#endif
constexpr int SLICE = 64, SLICES = SLICED ? TILE_N / SLICE : 1;
KC_STATIC_ASSERT(!SLICED || (!SWAP && !PINGPONG), "only a tile that the consumers share along M can be sliced");

// With STREAM_K, they are cut along K instead. See stream_k.cuh.
#ifndef STREAM_K
#define STREAM_K 0
#endif
KC_STATIC_ASSERT(!STREAM_K || !PINGPONG, "the consumers must share each piece of a tile");

// With CLIPPED, rows past the end of A and B are not loaded. See clipped_tile.cuh.
#ifndef CLIPPED
#define CLIPPED 0
#endif

// For a gated epilogue, a tile has runs of RUN adjacent rows of B, from its two halves in turn, and gives half as many
// columns of D. FOLD is how many of the accumulators' columns make one of the results'.
using fused::HALVES;
enum { RUN = HALVES == 1 ? TILE_N : SWAP ? 8 : TILE_N / 2, FOLD = SWAP ? 1 : HALVES };

// FP8 has a scale for each row of A and each 128 rows of B. A tile starts on a multiple of GRANULE rows of B, so each
// granule of it has one scale.
constexpr int SCALE_BLOCK = 128;
constexpr int GRANULE = (RUN & -RUN) < SCALE_BLOCK ? RUN & -RUN : SCALE_BLOCK, GRANULES = TILE_N / GRANULE;
constexpr int SCALE_BYTES = SCALED ? 4 * (TILE_M + (GRANULES > 16 ? round_up(GRANULES, 4) : 16)) : 0;

using TileA = conditional_t<A_TRANSPOSED, BoxedTile<TILE_M, CLUSTER_N, true>, SharedTile<TILE_M, CLUSTER_N>>;
#ifdef FUSED_GATED
KC_STATIC_ASSERT(!SWAP || !B_TRANSPOSED, "a transposed B cannot be loaded 8 rows at a time");
using TileB = StackedTile<TILE_N, CLUSTER_M, SWAP ? Stacking::by_eights : B_TRANSPOSED ? Stacking::transposed : Stacking::halves>;
using Store = conditional_t<RUN % 16 != 0, NarrowStore<Output, COLUMNS, SWAP, STORE_BUFFERS>, WarpStore<Output, RUN, false, STORE_BUFFERS>>;
#else
using TileB = conditional_t<B_TRANSPOSED || SLICED, BoxedTile<TILE_N, CLUSTER_M, B_TRANSPOSED>, SharedTile<TILE_N, CLUSTER_M>>;
using Store = WarpStore<Output, COLUMNS, SWAP, STORE_BUFFERS>;
#endif
using SliceB = BoxedTile<SLICE, CLUSTER_M, B_TRANSPOSED>;
using Ring = Pipeline<STAGES, BLOCKS>;
using Reduction = PartialSums<1, SLABS, COLUMNS / 2>;

// W8A8 has a slot for the scales of each team's tile. See tile_scales.cuh.
enum { SCALE_SLOTS = PINGPONG ? 2 : 1, SCALE_SLOT_BYTES = 8 * TILE_N + 4 * TILE_M + HAS_ZERO_POINTS * 4 * (TILE_N + TILE_M) };
enum { TILE_SCALES_BYTES = W8A8 ? SCALE_SLOTS * (SCALE_SLOT_BYTES + 2 * Mbarrier::BYTES) : 0 };

// Shared memory has the stages, the store buffers, an epilogue's staging if it wants that and there is room, the stages'
// or the tiles' scales, then the barriers. A stage has 128 bytes of K of A, and then of B.
#ifndef STAGING
#define STAGING 0  // bytes for each consumer warp
#endif
constexpr int STAGE_BYTES = TileA::BYTES + TileB::BYTES;
constexpr int STORE_OFFSET = STAGES * STAGE_BYTES;
constexpr int STAGING_OFFSET = STORE_OFFSET + 4 * CONSUMERS * Store::BYTES_PER_WARP;
constexpr int LAST_BYTES = STAGES * SCALE_BYTES + TILE_SCALES_BYTES + Ring::BYTES + TEAM_WARPS * Mbarrier::BYTES;
constexpr int STAGED_BYTES = STAGING_OFFSET + 4 * CONSUMERS * STAGING + LAST_BYTES <= 227 * 1024 ? STAGING : 0;
constexpr int SCALE_OFFSET = STAGING_OFFSET + 4 * CONSUMERS * STAGED_BYTES;
constexpr int RING_OFFSET = SCALE_OFFSET + STAGES * SCALE_BYTES + TILE_SCALES_BYTES;
constexpr int REDUCTION_OFFSET = RING_OFFSET + Ring::BYTES;
constexpr int SHARED_BYTES = SCALE_OFFSET + LAST_BYTES;

// Returns the split-K reduction. Its inbox reuses the stages, after the cluster barrier that ends the main loops.
KC_DEVICE Reduction reduction(u32 splits) { return {shared_base() + REDUCTION_OFFSET, shared_base(), splits}; }

// One operand in a stage, from some row on.
template <bool TRANSPOSED>
struct SmemOperand {
    Descriptor first;

    KC_DEVICE SmemOperand(u32 stage, int offset) : first(TRANSPOSED ? Descriptor(shared_base(), TILE_K * 128) : Descriptor(shared_base())) {
        first.low += stage * (STAGE_BYTES >> 4) + (offset >> 4);
    }

    KC_DEVICE u64 at(int row, int step) const { return first.at(row * 128 + step * (TRANSPOSED ? 16 * 128 : WGMMA_K_BYTES)); }
};

// A stage's operands, for the warpgroup whose rows begin at `first_row`.
struct Operands {
    static constexpr bool ROWS_TRANSPOSED = SWAP ? B_TRANSPOSED : A_TRANSPOSED, COLUMNS_TRANSPOSED = SWAP ? A_TRANSPOSED : B_TRANSPOSED;
    using Kind = conditional_t<A_TRANSPOSED || B_TRANSPOSED, Transposing<Input, ROWS_TRANSPOSED, COLUMNS_TRANSPOSED>, Input>;
    SmemOperand<ROWS_TRANSPOSED> rows;
    SmemOperand<COLUMNS_TRANSPOSED> columns;

    KC_DEVICE Operands(u32 stage, int first_row)
        : rows(stage, (SWAP ? TileA::BYTES : 0) + first_row * 128), columns(stage, SWAP ? 0 : TileA::BYTES) {}
};

using Scales = BatchedMatrix<const float>;  // a column for each 128 of K

// The tensors that a block reads and writes.
struct Tensors {
    const TensorMap &a, &b, &d;
    int n, k;
    Scales a_scales = {}, b_scales = {};
    Output* d_data = nullptr;  // these two are for schedules whose tiles overlap
    i64 d_stride = 0;
    const RowScales<Output>* row_scales = nullptr;  // W8A8's
    const TensorMap *a_tail = nullptr, *b_tail = nullptr;  // for CLIPPED
};

}  // namespace kc::gemm
