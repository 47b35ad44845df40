// Y^T = W^T * X^T on Hopper. Weights go to shared memory packed, are decoded in registers, and enter wgmma as its A
// operand; X is its B operand. A team of warpgroups has its own part of K, its own ring and its own producer thread.
#include "output.cuh"
#include "pdl.cuh"
#include "prefetch.cuh"
#include "sm90/clipped_tile.cuh"
#include "sm90/partial_sums.cuh"
#include "sm90/quantized_loop.cuh"
#include "staged_output.cuh"
#include "stream_k_reduce.cuh"
#include "weight_format.cuh"

using namespace kc;
using Element = dtype;

constexpr int PANELS = TILE_N / PANEL_COLUMNS;  // SLABS of them for each warpgroup of a team
constexpr int TEAM_WARPS = 4 * PANELS / SLABS, CONSUMERS = TEAMS * PANELS / SLABS;
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr int COUNT = TILE_M / 2;

// A lane of a scheduler has 512 registers for one warp of each warpgroup of each resident block.
constexpr int LAUNCH_REGISTERS = 512 / (RESIDENT * (CONSUMERS + 1)) / 8 * 8, PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = (LAUNCH_REGISTERS * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;
constexpr bool MOVES_REGISTERS = CONSUMERS * RESIDENT > 1;
// Steps of 16 in K that are decoded while the same number are multiplied.
constexpr int BATCH = SLABS == 1 && COUNT + 88 <= CONSUMER_REGISTERS ? 4 : 2;

// Shared memory has the barriers, each team's stages, then the inbox or the staged output. A stage has X in two boxes, then the panels.
constexpr int MAX_STAGES = 12, BARRIER_BYTES = 1024;
constexpr int BOX_K = 64, BOX_BYTES = TILE_M * 128, X_BYTES = 2 * BOX_BYTES;

using Sums = PartialSums<TEAMS, SLABS, COUNT>;

// The depth depends on the weights' width, so it is a run-time value.
struct Ring : SizedPipeline<MAX_STAGES> {
    KC_DEVICE Ring(int team, Stages stages)
        : SizedPipeline{{shared_base() + team * BYTES}, stages, BARRIER_BYTES + team * stages.depth * stages.bytes} {}
};

KC_STATIC_ASSERT(TEAMS * Ring::BYTES + TEAM_WARPS * Mbarrier::BYTES <= BARRIER_BYTES, "the barriers do not fit");

// How K is divided. The host does the divisions, since every instruction before the first load delays a short kernel.
#if STREAM_K
KC_STATIC_ASSERT(TEAMS == 1, "a piece of a tile has one team");
using Cuts = StreamK;
#else
struct Cuts {
    u32 whole_tiles;
    int each, extra;  // the blocks of each team of a cluster, and how many teams have one more

    KC_DEVICE Span share(int part) const { return {part * each + min(part, extra), (part + 1) * each + min(part + 1, extra)}; }
};
#endif

// Walks through the tiles of a team, each with the team's part of K. Where teams or a cluster share K, a block has one tile.
struct Work {
    Raster<TILE_M, TILE_N> raster;
    Cuts cuts;
    u32 position = blockIdx.y;
    PieceIterator pieces;
    TileIndex tile;
    Piece piece = {};  // its steps are blocks of the weights
    bool is_cut = false;

    KC_DEVICE Work(int m, int n, const Cuts& cuts, int team) : raster(m, n, true), cuts(cuts) {
#if STREAM_K
        piece.steps = cuts.all_steps();
#else
        piece.steps = cuts.share(blockIdx.x * TEAMS + team);
#endif
    }

    KC_DEVICE bool next() {
        u32 index = position;
        if (position < cuts.whole_tiles) {
            position += gridDim.y;
        } else {
#if STREAM_K
            if (pieces.is_over(cuts, blockIdx.y)) return false;
            piece = pieces.take(cuts, blockIdx.y), index = cuts.whole_tiles + piece.tile, is_cut = true;
#else
            return false;
#endif
        }
        tile = {0, int(index)};
        if (raster.tiles_m > 1) tile = raster[index];
        return true;
    }
};

// The tensor maps, and the way in which a consumer warp stores Y.
struct Maps {
    TensorMap x, x_tail;
#if STAGED
    TensorMap y;

    KC_DEVICE StagedOutput<Element> writer(u32 buffers, int warp) const { return {y, buffers + warp * SLABS * StagedOutput<Element>::STRIP_BYTES}; }
#else
    KC_DEVICE DirectOutput<Element> writer(u32, int) const { return {}; }
#endif

    KC_DEVICE auto x_tile(const Work& work, int m) const { return clipped(SharedTile<TILE_M, 1>{x}, x_tail, m - work.tile.m * TILE_M); }
};

// How a launch overlaps with the kernels before and after it.
struct PdlParams {
    EarlyRows x;
    int prefetch;  // blocks of each panel that start towards L2 while the previous kernel finishes
    int late;      // whether the next kernel starts only when this one's last loads are under way
};

// The packed weights in global memory.
struct Weights {
    const u8* bytes;
    u32 panel_bytes, block_bytes;  // the latter is 0 if the blocks differ in width
    int last_panel;

    KC_DEVICE u32 offset(int block, const Packing& packing) const { return block_bytes ? block * block_bytes : packing.offset(block); }

    // Past the last panel, that one is read again, and nothing is stored.
    KC_DEVICE const u8* panel(const Work& work, int i) const { return bytes + u64(min(work.tile.n * PANELS + i, last_panel)) * panel_bytes; }
};

static KC_DEVICE void prefetch_weights(const Work& work, const Weights& weights, const Packing& packing, int blocks) {
    const Span steps = work.piece.steps;
    const u32 begin = weights.offset(steps.begin, packing), bytes = weights.offset(min(steps.begin + blocks, steps.end), packing) - begin;
#pragma unroll
    for (int i = 0; i < PANELS; ++i) prefetch_bytes(weights.panel(work, i) + begin, bytes);
}

// `work` is at its first tile.
static KC_DEVICE void produce(Work work, Ring ring, const Maps& maps, int m, const Weights& weights, const Packing& packing) {
    const CachePolicy policy(work.raster.tiles_m == 1);
    do {
        const Span steps = work.piece.steps;
        const auto x = maps.x_tile(work, m);
        u32 offset = weights.offset(steps.begin, packing);
        wait_for_previous_kernel();
        for (int block = steps.begin; block < steps.end;) {
            const WidthSegment segment = packing.segment(block, steps.end);
            const u32 bytes = packing.block_bytes(segment.bits);
#pragma unroll 1
            for (; block < segment.end; ++block, offset += bytes, ring.advance()) {
                const Mbarrier filled = ring.acquire(2 * loaded_bytes(x) + PANELS * bytes);
                const u32 stage = shared_base() + ring.offset();
#pragma unroll
                for (int i = 0; i < PANELS; ++i) load_bytes(stage + X_BYTES + i * bytes, weights.panel(work, i) + offset, bytes, filled, policy);
                x.load(stage, work.tile.m * TILE_M, block * BLOCK_ROWS, filled);
                x.load(stage + BOX_BYTES, work.tile.m * TILE_M, block * BLOCK_ROWS + BOX_K, filled);
            }
        }
    } while (work.next());
}

// `work` is at its first tile.
template <class Writer, class Epilogue>
static KC_DEVICE void consume(Work work, Ring ring, const Packing& packing, const Sums& sums, const Output<Element>& output,
                              const Writer& writer, const Epilogue& epilogue, int team, int warp) {
    wait_for_previous_kernel();
    do {
        const int row = work.tile.m * TILE_M, column = work.tile.n * TILE_N + warp / 4 * SLABS * PANEL_COLUMNS;
        epilogue.prefetch(row + warp % 4 * (TILE_M / 4), column, TILE_M / 4, SLABS * PANEL_COLUMNS);
        float acc[SLABS][COUNT] = {};
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
            output.prefetch_bias(column + slab * PANEL_COLUMNS + warp % 4 * STRIP_COLUMNS), fence_registers(acc[slab]);
        for (int block = work.piece.steps.begin; block < work.piece.steps.end;) {
            const WidthSegment segment = packing.segment(block, work.piece.steps.end);
            with_weight_fragment<Element>(segment.bits, packing, [&](auto strip) {
                multiply_packed<Element, typename decltype(strip)::type, BATCH, COUNT>(acc, ring, segment.end - block,
                                                                                       packing.block_bytes(segment.bits), packing, warp);
            });
            block = segment.end;
        }
#if STREAM_K
        if (work.is_cut && !reduce_pieces(acc, work.cuts, work.piece, warp, TEAM_WARPS)) continue;
#else
        if (sums.blocks > 1) cluster_wait();
        if ((TEAMS > 1 || sums.blocks > 1) && !sums.reduce(acc, blockIdx.x, team, warp)) break;
#endif
        rescale_sums<Element>(acc);
        writer.wait();
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            const int first_column = column + slab * PANEL_COLUMNS + warp % 4 * STRIP_COLUMNS;
            writer.template finish<COUNT>(output, slab, acc[slab], row, first_column, epilogue);
        }
    } while (work.next());
    writer.wait();
}

// The grid's x is the cluster, whose blocks share K.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gemm_quant_wgmma(const __grid_constant__ Maps maps, Weights weights, Packing packing, Output<Element> output, Stages stages,
                 Cuts cuts, PdlParams pdl KC_AND_EPILOGUE) {
    KC_ASSERT(shared_base() % 1024 == 0 && stages.bytes % 1024 == 0 && stages.depth <= MAX_STAGES);
    const int warp = warp_id(), producer = warp - 4 * CONSUMERS, team = producer < 0 ? warp / TEAM_WARPS : producer;
    const Sums sums{shared_base() + TEAMS * Ring::BYTES, shared_base() + BARRIER_BYTES + TEAMS * stages.depth * stages.bytes, gridDim.x};
    if (warp == 1 && elect_one()) pdl.x.prefetch();
    Work work(output.m, output.n, cuts, team);
    const bool has_work = work.next();
    if (has_work && warp == 1 && elect_one()) map_of(maps.x_tile(work, output.m)).prefetch_descriptor();
    if (has_work && 0 <= producer && producer < TEAMS && elect_one()) prefetch_weights(work, weights, packing, pdl.prefetch);
    if (warp == 0 && (TEAMS > 1 || sums.blocks > 1) && elect_one()) {
#pragma unroll
        for (int each = 0; each < TEAM_WARPS; ++each) sums.init(each);
        Mbarrier::publish_inits();
    }
    if (2 <= warp && warp < 2 + TEAMS && elect_one()) Ring(warp - 2, stages).init(TEAM_WARPS);
    __syncthreads();
    if (gridDim.x > 1) cluster_arrive_relaxed();
    if (!pdl.late) allow_next_kernel();
    if (!has_work) return;

    if (producer >= 0) {
        if constexpr (MOVES_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
        if (producer < TEAMS && elect_one()) produce(work, Ring(team, stages), maps, output.m, weights, packing), allow_next_kernel();
    } else {
        if constexpr (MOVES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
        consume(work, Ring(team, stages), packing, sums, output, maps.writer(sums.inbox, warp), KC_EPILOGUE, team, warp % TEAM_WARPS);
    }
}
