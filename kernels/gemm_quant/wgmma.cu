// Y^T = W^T * X^T on Hopper. Weights go to shared memory packed, are decoded in registers, and enter wgmma as its A
// operand; X is its B operand. A team of warpgroups has its own part of K, its own ring and its own producer thread.
#include "output.cuh"
#include "pdl.cuh"
#include "scheduler.cuh"
#include "sm90/bulk.cuh"
#include "sm90/partial_sums.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/quantized_loop.cuh"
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

// Shared memory has the barriers, each team's stages, then the inbox. A stage has X in two boxes, then the panels.
constexpr int MAX_STAGES = 12, BARRIER_BYTES = 1024;
constexpr int BOX_K = 64, BOX_BYTES = TILE_M * 128, X_BYTES = 2 * BOX_BYTES;

using Sums = PartialSums<TEAMS, SLABS, COUNT>;

// The depth depends on the weights' width, so it is a run-time value.
struct Ring : SizedPipeline<MAX_STAGES> {
    KC_DEVICE Ring(int team, Stages stages)
        : SizedPipeline{{shared_base() + team * BYTES}, stages, BARRIER_BYTES + team * stages.depth * stages.bytes} {}
};

KC_STATIC_ASSERT(TEAMS * Ring::BYTES + TEAM_WARPS * Mbarrier::BYTES <= BARRIER_BYTES, "the barriers do not fit");

// The tiles of a team, and its part of K. Where K is shared, a block has one tile.
struct Work {
    Raster<TILE_M, TILE_N> raster;
    u32 first, step, rank;
    Span blocks;

    KC_DEVICE Work(int m, int n, const Packing& packing, int team)
        : raster(m, n, true), first(blockIdx.y), step(gridDim.y), rank(blockIdx.x),
          blocks(split_range(packing.blocks(), rank * TEAMS + team, gridDim.x * TEAMS)) {}
};

// How a launch overlaps with the kernels before and after it.
struct PdlParams {
    int prefetch;  // blocks of each panel that start towards L2 while the previous kernel finishes
    int late;      // whether the next kernel starts only when this one's last loads are under way
};

static KC_DEVICE void produce(const Work& work, Ring ring, const TensorMap& x_map, const u8* weight, const Packing& packing,
                              int n, PdlParams pdl) {
    const u32 panel_bytes = packing.panel_bytes(), begin = packing.offset(work.blocks.begin);
    const int last_panel = (n - 1) / PANEL_COLUMNS;

    for (u32 index = work.first; index < work.raster.count(); index += work.step) {
        const TileIndex tile = work.raster[index];
        // Past the last panel, that one is read again, and nothing is stored.
        const auto panel = [&](int i) { return weight + u64(min(tile.n * PANELS + i, last_panel)) * panel_bytes; };
        if (index == work.first) {
            const u32 bytes = packing.offset(min(work.blocks.begin + pdl.prefetch, work.blocks.end)) - begin;
#pragma unroll
            for (int i = 0; i < PANELS; ++i) prefetch_bytes(panel(i) + begin, bytes);
            wait_for_previous_kernel();
        }
        u32 offset = begin;
        for (int block = work.blocks.begin; block < work.blocks.end;) {
            const WidthSegment segment = packing.segment(block, work.blocks.end);
            const u32 bytes = packing.block_bytes(segment.bits);
#pragma unroll 1
            for (; block < segment.end; ++block, offset += bytes, ring.advance()) {
                const Mbarrier filled = ring.acquire(X_BYTES + PANELS * bytes);
                const u32 stage = shared_base() + ring.offset();
#pragma unroll
                for (int i = 0; i < PANELS; ++i) load_bytes(stage + X_BYTES + i * bytes, panel(i) + offset, bytes, filled);
                x_map.load(stage, tile.m * TILE_M, block * BLOCK_ROWS, filled);
                x_map.load(stage + BOX_BYTES, tile.m * TILE_M, block * BLOCK_ROWS + BOX_K, filled);
            }
        }
    }
    allow_next_kernel();
}

template <class Epilogue>
static KC_DEVICE void consume(const Work& work, Ring ring, const Packing& packing, const Sums& sums, const Output<Element>& output,
                              const Epilogue& epilogue, int team, int warp) {
    wait_for_previous_kernel();
    for (u32 index = work.first; index < work.raster.count(); index += work.step) {
        const TileIndex tile = work.raster[index];
        epilogue.prefetch(tile.m * TILE_M + warp % 4 * (TILE_M / 4), tile.n * TILE_N + warp / 4 * SLABS * PANEL_COLUMNS, TILE_M / 4,
                          SLABS * PANEL_COLUMNS);
        float acc[SLABS][COUNT] = {};
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) fence_registers(acc[slab]);
        for (int block = work.blocks.begin; block < work.blocks.end;) {
            const WidthSegment segment = packing.segment(block, work.blocks.end);
            with_weight_fragment<Element>(segment.bits, packing, [&](auto strip) {
                multiply_packed<Element, typename decltype(strip)::type, BATCH, COUNT>(acc, ring, segment.end - block,
                                                                                       packing.block_bytes(segment.bits), packing, warp);
            });
            block = segment.end;
        }
        if ((TEAMS > 1 || sums.blocks > 1) && !sums.reduce(acc, work.rank, team, warp)) break;
        rescale_sums<Element>(acc);
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            const int column = tile.n * TILE_N + (warp / 4 * SLABS + slab) * PANEL_COLUMNS + warp % 4 * STRIP_COLUMNS;
            output.finish<COUNT>(acc[slab], tile.m * TILE_M, column, epilogue);
        }
    }
}

// The grid's x is the cluster, whose blocks share K.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gemm_quant_wgmma(const __grid_constant__ TensorMap x_map, const u8* weight, Packing packing, Output<Element> output,
                 Stages stages, PdlParams pdl KC_AND_EPILOGUE) {
    KC_ASSERT(shared_base() % 1024 == 0 && stages.bytes % 1024 == 0 && stages.depth <= MAX_STAGES);
    const int warp = warp_id(), producer = warp - 4 * CONSUMERS;
    const Sums sums{shared_base() + TEAMS * Ring::BYTES, shared_base() + BARRIER_BYTES + TEAMS * stages.depth * stages.bytes, gridDim.x};
    if (warp == 0 && lane_id() < TEAM_WARPS) sums.init(lane_id()), Mbarrier::publish_inits();
    if (warp == 1 && elect_one()) x_map.prefetch_descriptor();
    if (0 <= producer && producer < TEAMS && elect_one()) Ring(producer, stages).init(TEAM_WARPS);
    __syncthreads();
    if (gridDim.x > 1) cluster_sync_relaxed();
    if (!pdl.late) allow_next_kernel();

    if (producer >= 0) {
        if constexpr (MOVES_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
        if (producer < TEAMS && elect_one())
            produce(Work(output.m, output.n, packing, producer), Ring(producer, stages), x_map, weight, packing, output.n, pdl);
    } else {
        if constexpr (MOVES_REGISTERS) grow_registers<CONSUMER_REGISTERS>();
        const int team = warp / TEAM_WARPS;
        consume(Work(output.m, output.n, packing, team), Ring(team, stages), packing, sums, output, KC_EPILOGUE, team, warp % TEAM_WARPS);
    }
}
