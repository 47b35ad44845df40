// One block of a Hopper GEMM, D = A * B^T. One thread feeds a ring of stages by TMA, one warp adds FP8's scales to them,
// and one or two warpgroups multiply with wgmma. A, B and D are each a stack of matrices: a batch, or the experts.
#pragma once
#include "../pdl.cuh"
#include "consumer.cuh"

namespace kc::gemm {

template <class Schedule>
KC_DEVICE void produce(Schedule schedule, Ring ring, Span k_tiles, const Tensors& tensors) {
    const u16 sharing_a = (1 | 1 << CLUSTER_M) << Cursor::rank_m(), sharing_b = 3 << Cursor::rank_n() * CLUSTER_M;
    const TileA a{tensors.a, Cursor::rank_n(), sharing_a};
    const TileB b{tensors.b, Cursor::rank_m(), sharing_b};
    Tile tile;
    if (!schedule.next(tile)) return;
    if (!Schedule::READS_MEMORY) {
        // B is the weights. Start them towards L2 while the previous kernel finishes.
        const int ahead = min(k_tiles.end, k_tiles.begin + STAGES);
        for (int k = k_tiles.begin * TILE_K; k < ahead * TILE_K; k += TILE_K) b.prefetch(tile.n, k, tile.group);
        wait_for_previous_kernel();
    }
    const auto load_with = [&](const auto& of_b) {
        for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile, ring.advance()) {
            const Mbarrier filled = ring.acquire(a.BYTES + of_b.BYTES);
            const u32 destination = shared_base() + ring.stage * STAGE_BYTES;
            const int k = k_tile * TILE_K;
            if (CLUSTER_M == 1 || tile.shares_b)
                of_b.load(destination + a.BYTES, tile.n, k, filled, tile.group);
            else
                of_b.load_alone(destination + a.BYTES, tile.n, k, filled, tile.group);
            a.load(destination, tile.m, k, filled, tile.layer);
        }
    };
    do {
        if (tile.is_slice)
            load_with(SliceB{tensors.b, Cursor::rank_m(), sharing_b});
        else
            load_with(b);
    } while (schedule.next(tile));
}

// Only a cluster without multicast or turns can split K, so any other takes `splits` as 1.
KC_DEVICE int usable_splits(int splits) { return BLOCKS == 1 && !PINGPONG ? splits : 1; }

template <class Schedule, class Finish = fused::Nothing>
KC_DEVICE void run(Schedule schedule, const Tensors& tensors, int splits = 1, const Finish& finish = {}) {
    using Consuming = Consumer<Schedule, Finish>;
    constexpr bool NEEDS_MORE_REGISTERS = CONSUMERS == 2 && Consuming::DATA_REGISTERS > 112;
    // Loading the scales of many rows takes more than usual, and an epilogue's inputs need all that can be spared.
    constexpr int PRODUCER_REGISTERS = SCALED ? (TILE_M > 128 ? 56 : 40) : Finish::WORDS && !STAGED_BYTES && !PINGPONG ? 24 : 40;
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
    if (Schedule::READS_MEMORY) wait_for_previous_kernel();
    if constexpr (SLICED) schedule.plan_slices();

    if (warp >= 4 * CONSUMERS) {
        if constexpr (NEEDS_MORE_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
        if (warp == 4 * CONSUMERS && elect_one()) produce(schedule, ring, k_tiles, tensors);
        if (SCALED && warp == 4 * CONSUMERS + 1) {
            wait_for_previous_kernel();
            load_scales(schedule, ring, k_tiles, tensors.a_scales, tensors.b_scales, tensors.n);
        }
        __syncwarp();
        if (splits > 1) reduction.stand_by();
    } else {
        if constexpr (NEEDS_MORE_REGISTERS) grow_registers<(504 - PRODUCER_REGISTERS) / 2>();
        wait_for_previous_kernel();
        Consuming{schedule, ring, tensors, finish, warp, k_tiles.end - k_tiles.begin, splits}.run();
    }
    // A block's barriers must outlive its peers' last releases.
    if (BLOCKS > 1) cluster_meet();
}

}  // namespace kc::gemm
