// One block of a Hopper GEMM, D = A * B^T. One thread feeds a ring of stages by TMA, one warp adds FP8's scales to them,
// and one or two warpgroups multiply with wgmma. A, B and D are each a stack of matrices, of one if the GEMM is dense.
#pragma once
#include "../fused/epilogue.cuh"
#include "../pdl.cuh"
#include "block_scaled.cuh"
#include "main_loop.cuh"
#include "schedule.cuh"

namespace kc::gemm {

struct Tensors {
    const TensorMap &a, &b, &d;
    int n, k;
    Scales a_scales = {}, b_scales = {};
    Output* d_data = nullptr;  // these two are for schedules whose tiles overlap
    i64 d_stride = 0;
};

template <class Schedule>
KC_DEVICE void produce(Schedule schedule, Ring ring, Span k_tiles, const Tensors& tensors) {
    const TileA a{tensors.a, Cursor::rank_n(), u16((1 | 1 << CLUSTER_M) << Cursor::rank_m())};
    const TileB b{tensors.b, Cursor::rank_m(), u16(3 << Cursor::rank_n() * CLUSTER_M)};
    if (Schedule::READS_MEMORY) wait_for_previous_kernel();
    Tile tile;
    if (!schedule.next(tile)) return;
    if (!Schedule::READS_MEMORY) {
        // B is the weights. Start them towards L2 while the previous kernel finishes.
        const int ahead = min(k_tiles.end, k_tiles.begin + STAGES);
        for (int k = k_tiles.begin * TILE_K; k < ahead * TILE_K; k += BOX_K) b.prefetch(tile.n, k, tile.group);
        wait_for_previous_kernel();
    }
    do {
        for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile, ring.advance()) {
            const Mbarrier filled = ring.acquire(STAGE_BYTES);
#pragma unroll
            for (int box = 0; box < BOXES; ++box) {
                const u32 destination = shared_base() + ring.stage * STAGE_BYTES + box * BOX_BYTES;
                const int k = k_tile * TILE_K + box * BOX_K;
                if (CLUSTER_M == 1 || tile.shares_b)
                    b.load(destination + TileA::BYTES, tile.n, k, filled, tile.group);
                else
                    b.load_alone(destination + TileA::BYTES, tile.n, k, filled, tile.group);
                a.load(destination, tile.m, k, filled, tile.layer);
            }
        }
    } while (schedule.next(tile));
}

template <class Schedule, class Finish>
KC_DEVICE void consume(Schedule schedule, Ring ring, int k_tiles, const Tensors& tensors, int warp, int splits, const Finish& finish) {
    const int team = warp / 4, first_row = PINGPONG ? 0 : team * SLABS * WGMMA_ROWS;
    const Turns turns{team};
    const Reduction reduce{shared_base() + REDUCTION_OFFSET};
    Store store{tensors.d, shared_base() + STORE_OFFSET + warp * Store::BYTES_PER_WARP};
    wait_for_previous_kernel();

    Tile tile;
    for (int turn = 0; schedule.next(tile); ++turn) {
        if (PINGPONG && turn % 2 != team) {
            ring.skip(k_tiles);
            continue;
        }
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            const int row = first_row + slab * WGMMA_ROWS + warp % 4 * 16;
            SWAP ? finish.prefetch(tile.m, tile.n + row, COLUMNS, 16) : finish.prefetch(tile.m + row, tile.n, 16, COLUMNS);
        }
        Accumulators acc;
        if constexpr (SCALED) {
            multiply_scaled(acc, ring, k_tiles, first_row);
        } else {
            Tile following;
            const bool hands_over = PINGPONG && Schedule(schedule).next(following);
            if (PINGPONG && turn > 0) turns.wait();
            multiply(acc, ring, k_tiles, first_row, [&] { if (hands_over) turns.pass(); });
        }
        if (splits > 1 && !reduce(acc, shared_base(), warp, splits)) break;
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            const int row = (SWAP ? tile.n : tile.m) + first_row + slab * WGMMA_ROWS + warp % 4 * 16;
            const int column = SWAP ? tile.m : tile.n;
            if ((SWAP ? column : row) >= tile.m_end) continue;
            finish.template fragment<SWAP, COLUMNS / 2>(acc[slab], row, column);
            if (!Finish::FIRST_IS_D) continue;
            if (Schedule::TILES_OVERLAP && (SWAP ? column + COLUMNS : row + 16) > tile.m_end)
                store_clipped<Output, SWAP>(acc[slab], row, column, tensors.d_data, tensors.d_stride, tile.m_end, tensors.n);
            else
                store(acc[slab], row, column, tile.layer);
        }
    }
    store.drain();
}

// Only a cluster without multicast or turns can split K, so any other takes `splits` as 1.
KC_DEVICE int usable_splits(int splits) { return BLOCKS == 1 && !PINGPONG ? splits : 1; }

template <class Schedule, class Finish = fused::Nothing>
KC_DEVICE void run(const Schedule& schedule, const Tensors& tensors, int splits = 1, const Finish& finish = {}) {
    constexpr bool NEEDS_MORE_REGISTERS = CONSUMERS == 2 && SLABS * COLUMNS + (SCALED ? PIECE : 0) > 224;
    KC_ASSERT(shared_base() % 1024 == 0 && SHARED_BYTES <= shared_bytes());
    const int warp = warp_id();
    const Ring ring{shared_base() + RING_OFFSET};
    const Reduction reduction{shared_base() + REDUCTION_OFFSET};
    const Span k_tiles = share_of(ceil_div(tensors.k, TILE_K), blockIdx.x % splits, splits);
    if (warp == 0 && elect_one()) ring.init(TEAM_WARPS, SCALED ? WARP : 0);
    if (warp == 1 && elect_one()) {
        tensors.b.prefetch_descriptor(), tensors.a.prefetch_descriptor();
        if (Finish::FIRST_IS_D) tensors.d.prefetch_descriptor();
    }
    if (warp == 2 && splits > 1 && elect_one()) reduction.init();
    __syncthreads();
    if (BLOCKS > 1) cluster_meet();
    allow_next_kernel();

    if (warp >= 4 * CONSUMERS) {
        if constexpr (NEEDS_MORE_REGISTERS) shrink_registers<56>();
        if (warp == 4 * CONSUMERS && elect_one()) produce(schedule, ring, k_tiles, tensors);
        if (SCALED && warp == 4 * CONSUMERS + 1) {
            wait_for_previous_kernel();
            load_scales(schedule, ring, k_tiles, tensors.a_scales, tensors.b_scales, tensors.n);
        }
        __syncwarp();
        if (splits > 1) reduction.stand_by();
    } else {
        if constexpr (NEEDS_MORE_REGISTERS) grow_registers<224>();
        consume(schedule, ring, k_tiles.end - k_tiles.begin, tensors, warp, splits, finish);
    }
    // A block's barriers must outlive its peers' last releases.
    if (BLOCKS > 1) cluster_meet();
}

}  // namespace kc::gemm
