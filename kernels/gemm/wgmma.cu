// D = A * B^T on Hopper. One thread feeds a ring of stages by TMA, and one or two warpgroups multiply with wgmma.
// Blocks are persistent: each cluster takes every (grid / cluster)th tile.
#include "pdl.cuh"
#include "scheduler.cuh"
#include "sm90/cluster_reduce.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/store.cuh"
#include "sm90/wgmma.cuh"

using namespace kc;
using Element = dtype;

// wgmma has 64 rows and any multiple of 8 columns. SWAP computes D^T = B * A^T, so that a small M is the columns.
constexpr int ROWS = SWAP ? TILE_N : TILE_M, COLUMNS = SWAP ? TILE_M : TILE_N;
// Two consumers either share a tile's rows or, with PINGPONG, take whole tiles in turn.
constexpr int CONSUMERS = PINGPONG || ROWS > WGMMA_ROWS ? 2 : 1;
constexpr int TEAM_WARPS = 4 * (PINGPONG ? 1 : CONSUMERS);
constexpr int SLABS = ROWS / (16 * TEAM_WARPS);  // of 64 rows, per warpgroup
constexpr int THREADS = (CONSUMERS + 1) * WARPGROUP;
constexpr bool NEEDS_MORE_REGISTERS = CONSUMERS == 2 && SLABS * COLUMNS > 192;
constexpr int BLOCKS = CLUSTER_M * CLUSTER_N;
constexpr int BOX_K = 128 / sizeof(Element), BOXES = TILE_K / BOX_K;

using TileA = SharedTile<TILE_M, CLUSTER_N>;
using TileB = SharedTile<TILE_N, CLUSTER_M>;
using Ring = Pipeline<STAGES, BLOCKS>;
using Store = WarpStore<Element, COLUMNS, SWAP>;

// Shared memory has the stages, the store buffers, then the barriers. A stage has A and B for each 64 of K.
constexpr int BOX_BYTES = TileA::BYTES + TileB::BYTES, STAGE_BYTES = BOXES * BOX_BYTES;
constexpr int STORE_OFFSET = STAGES * STAGE_BYTES;
constexpr int BARRIER_OFFSET = STORE_OFFSET + 4 * CONSUMERS * Store::BYTES_PER_WARP;

KC_STATIC_ASSERT(SLABS * COLUMNS <= 256, "a thread would have more than 128 accumulators");

// The tiles of this block, and its share of K. A split cluster has one tile, and no multicast.
struct Work {
    Raster<TILE_M * CLUSTER_M, TILE_N * CLUSTER_N> raster;
    u32 first, step;
    int rank_m, rank_n;
    Span k_tiles;

    KC_DEVICE Work(int m, int n, int k, int splits, bool across_m)
        : raster(m, n, across_m), first(blockIdx.x / (BLOCKS * splits)), step(gridDim.x / (BLOCKS * splits)),
          rank_m(blockIdx.x % CLUSTER_M), rank_n(blockIdx.x / CLUSTER_M % CLUSTER_N),
          k_tiles(share_of(ceil_div(k, TILE_K), blockIdx.x % splits, splits)) {}

    // The first row and column of a tile in D.
    KC_DEVICE TileIndex origin(u32 index) const {
        const TileIndex tile = raster[index];
        return {(tile.m * CLUSTER_M + rank_m) * TILE_M, (tile.n * CLUSTER_N + rank_n) * TILE_N};
    }
};

static KC_DEVICE void produce(const Work& work, Ring ring, const TensorMap& a_map, const TensorMap& b_map) {
    const TileA a{a_map, work.rank_n, u16((1 | 1 << CLUSTER_M) << work.rank_m)};
    const TileB b{b_map, work.rank_m, u16(3 << work.rank_n * CLUSTER_M)};

    // B is the weights. Start them towards L2 while the previous kernel finishes.
    TileIndex tile = work.origin(work.first);
    const int ahead = min(work.k_tiles.end, work.k_tiles.begin + STAGES);
    for (int k = work.k_tiles.begin * TILE_K; k < ahead * TILE_K; k += BOX_K) b.prefetch(tile.n, k);
    wait_for_previous_kernel();

    for (u32 index = work.first; index < work.raster.count(); index += work.step) {
        if (index != work.first) tile = work.origin(index);
        for (int k_tile = work.k_tiles.begin; k_tile < work.k_tiles.end; ++k_tile, ring.advance()) {
            const Mbarrier filled = ring.acquire(STAGE_BYTES);
#pragma unroll
            for (int box = 0; box < BOXES; ++box) {
                const u32 destination = shared_base() + ring.stage * STAGE_BYTES + box * BOX_BYTES;
                b.load(destination + TileA::BYTES, tile.n, k_tile * TILE_K + box * BOX_K, filled);
                a.load(destination, tile.m, k_tile * TILE_K + box * BOX_K, filled);
            }
        }
    }
}

// Issues the wgmmas of one stage, for the warpgroup's rows from `first_row`.
static KC_DEVICE void multiply(float (&acc)[SLABS][COLUMNS / 2], u32 stage, int first_row, bool add) {
    const u32 a = shared_base() + stage * STAGE_BYTES, b = a + TileA::BYTES;
    const Descriptor rows((SWAP ? b : a) + first_row * 128), columns(SWAP ? a : b);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4 * BOXES; ++step) {
        const u32 offset = step / 4 * BOX_BYTES + step % 4 * WGMMA_K_BYTES;
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
            wgmma<Element>(acc[slab], rows.at(offset + slab * WGMMA_ROWS * 128), columns.at(offset), add || step > 0);
    }
    wgmma_commit();
}

static KC_DEVICE void consume(const Work& work, Ring ring, const TensorMap& d_map, int warp, int splits) {
    const int group = warp / 4, first_row = PINGPONG ? 0 : group * SLABS * WGMMA_ROWS;
    const int k_tiles = work.k_tiles.end - work.k_tiles.begin;
    const Turns turns{group};
    Store store{d_map, shared_base() + STORE_OFFSET + warp * Store::BYTES_PER_WARP};
    wait_for_previous_kernel();

    for (u32 index = work.first, turn = 0; index < work.raster.count(); index += work.step, ++turn) {
        if (PINGPONG && turn % 2 != group) {
            ring.skip(k_tiles);
            continue;
        }
        const TileIndex tile = work.origin(index);
        if (PINGPONG && turn > 0) turns.wait();

        // One stage's wgmmas stay in flight while the next are issued, so each stage is released a step late.
        float acc[SLABS][COLUMNS / 2];
        u32 previous = 0;
        for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring.advance()) {
            ring.wait();
            multiply(acc, ring.stage, first_row, k_tile > 0);
            wgmma_wait<1>();
            if (k_tile > 0) ring.release(previous);
            previous = ring.stage;
        }
        if (PINGPONG && index + work.step < work.raster.count()) turns.pass();
        wgmma_wait<0>();
        ring.release(previous);
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) pin(acc[slab]);

        if (!PINGPONG && BLOCKS == 1 && splits > 1 && !reduce_over_cluster(acc, shared_base(), warp, splits)) break;
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            const int row = first_row + slab * WGMMA_ROWS + warp % 4 * 16;
            store(acc[slab], (SWAP ? tile.n : tile.m) + row, SWAP ? tile.m : tile.n);
        }
    }
    store.drain();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
gemm_wgmma(const __grid_constant__ TensorMap a_map, const __grid_constant__ TensorMap b_map,
           const __grid_constant__ TensorMap d_map, int m, int n, int k, int splits, bool across_m) {
    KC_ASSERT(shared_base() % 1024 == 0 && BARRIER_OFFSET + Ring::BYTES <= shared_bytes());
    const int warp = warp_id();
    const Ring ring{shared_base() + BARRIER_OFFSET};
    if (warp == 0 && elect_one()) ring.init(TEAM_WARPS);
    if (warp == 1 && elect_one()) b_map.prefetch_descriptor(), a_map.prefetch_descriptor(), d_map.prefetch_descriptor();
    const Work work(m, n, k, splits, across_m);
    __syncthreads();
    if (BLOCKS > 1) cluster_meet();
    allow_next_kernel();

    if (warp >= 4 * CONSUMERS) {
        if constexpr (NEEDS_MORE_REGISTERS) shrink_registers<40>();
        if (warp == 4 * CONSUMERS && elect_one()) produce(work, ring, a_map, b_map);
        __syncwarp();
        if (splits > 1) stand_by_for_reduction();
    } else {
        if constexpr (NEEDS_MORE_REGISTERS) grow_registers<232>();
        consume(work, ring, d_map, warp, splits);
    }
    // A block's barriers must outlive its peers' last releases.
    if (BLOCKS > 1) cluster_meet();
}
