// One block of a Hopper GEMM, D = A * B^T. One thread feeds a ring of stages by TMA, one warp loads any scales,
// and one or two warpgroups multiply with wgmma. A, B and D are each a batch of matrices, or one matrix for each expert.
#pragma once
#include "../pdl.cuh"
#include "consumer.cuh"

namespace kc::gemm {

// How the host chooses to divide K, and to overlap the next launch.
struct LaunchParams {
    int splits = 1;  // blocks of a cluster that share each tile's K
    int lead = 0;    // the next kernel may start when this many stages are left to load
#if STREAM_K
    StreamK stream_k;
#endif

    // Only a cluster without multicast, PINGPONG or STREAM_K can split K.
    KC_DEVICE int usable_splits() const { return BLOCKS == 1 && !PINGPONG && !STREAM_K ? splits : 1; }

    KC_DEVICE auto dense_schedule(int batch, int m, int n, bool across_m) const {
        const DenseSchedule tiles(batch, m, n, across_m);
#if STREAM_K
        return StreamSchedule(tiles, stream_k);
#else
        return tiles;
#endif
    }
};

// Returns the block's part of K, with no integer division. A rounding error only moves a boundary, for both blocks at it.
KC_DEVICE Span own_steps(int count, int splits) {
    float share;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(float(splits)));
    const int part = splits > 1 ? cluster_rank() : 0;
    const int begin = (count * part + 0.5f) * share, end = (count * (part + 1) + 0.5f) * share;
    return {begin, part + 1 == splits ? count : end};
}

// Returns what loads an operand's tile, given how many rows the operand has from the tile's first on.
template <bool CLIPS, class Whole>
KC_DEVICE auto loader(const Whole& whole, const TensorMap* tail, int rows_left) {
    if constexpr (CLIPS)
        return clipped(whole, *tail, rows_left);
    else
        return whole;
}

// Prefetches the tensor maps that the first tile's loads use. TMA fetches one at a time, so any other would delay those loads.
template <class Schedule>
KC_DEVICE void prefetch_descriptors(Schedule schedule, const Tensors& tensors) {
    Tile tile;
    if (!schedule.template next<true>(tile)) return;
    map_of(loader<true>(TileB{tensors.b, TileIterator::rank_m()}, tensors.b_tail, tensors.n - tile.n)).prefetch_descriptor();
    map_of(loader<true>(TileA{tensors.a, TileIterator::rank_n()}, tensors.a_tail, tile.m_end - tile.m)).prefetch_descriptor();
}

// Prefetches the first stages of B, the weights, into L2 while the previous kernel finishes and leaves memory idle. That is
// less than half of the ring, or memory would stand idle again while the ring filled from L2.
template <bool CLIPS, class Schedule>
KC_DEVICE void prefetch_weights(Schedule schedule, Span k_tiles, const Tensors& tensors) {
    Tile tile;
    if (!schedule.template next<true>(tile)) return;
    if constexpr (STREAM_K) k_tiles = schedule.piece.steps;
    const auto b = loader<CLIPS>(TileB{tensors.b, TileIterator::rank_m()}, tensors.b_tail, tensors.n - tile.n);
    const int end = min(k_tiles.end, k_tiles.begin + STAGES * 2 / 5);
    if constexpr (Schedule::READS_MEMORY) {
        for (int k_tile = k_tiles.begin; k_tile < end; ++k_tile) b.prefetch(tile.n, k_tile * TILE_K, tile.group);
    } else {  // these are a dense GEMM's first instructions, so they are unrolled
#pragma unroll
        for (int i = 0; i < STAGES * 2 / 5; ++i)
            if (k_tiles.begin + i < k_tiles.end) b.prefetch(tile.n, (k_tiles.begin + i) * TILE_K, tile.group);
    }
}

// Rows of B that only one tile reads are marked to leave L2 first. A taller tile was slower with the mark, probably because
// what L2 fetches beside one stage is gone by the next. Other loads have no policy, since even the normal one slows shared reads.
// W8A8's configs were tuned with a policy on every load of B.
enum { MOST_MARKED_ROWS = 64 };

// The producer thread's loop. It lets the next kernel start only near the end, so that its prefetches do not compete
// with these loads.
template <bool CLIPS, class Schedule>
KC_DEVICE void produce(Schedule schedule, Ring ring, Span k_tiles, const Tensors& tensors, int lead) {
    const u16 sharing_a = (1 | 1 << CLUSTER_M) << TileIterator::rank_m(), sharing_b = 3 << TileIterator::rank_n() * CLUSTER_M;
    const TileA whole_a{tensors.a, TileIterator::rank_n(), sharing_a};
    const TileB whole_b{tensors.b, TileIterator::rank_m(), sharing_b};
    Tile tile;
    const auto load_with = [&](const auto& of_b) {
        if constexpr (STREAM_K) k_tiles = schedule.piece.steps;
        int trigger_k_tile = -1;
        bool is_read_once = false;
        if constexpr (!Schedule::READS_MEMORY) {
            if (schedule.is_over()) trigger_k_tile = max(k_tiles.begin, k_tiles.end - lead);
            is_read_once = schedule.is_one_row();
        }
        for (int k_tile = k_tiles.begin; k_tile < k_tiles.end; ++k_tile, ring.advance()) {
            const auto a = loader<CLIPS>(whole_a, tensors.a_tail, tile.m_end - tile.m);
            const auto b = loader<CLIPS>(of_b, tensors.b_tail, tensors.n - tile.n);
            const Mbarrier filled = ring.acquire(loaded_bytes(a) + loaded_bytes(b));
            const u32 destination = shared_base() + ring.stage * STAGE_BYTES;
            const int k = k_tile * TILE_K;
            if (!Schedule::READS_MEMORY && k_tile == trigger_k_tile) allow_next_kernel();
            if (W8A8 || (TILE_M <= MOST_MARKED_ROWS && is_read_once))
                b.load(destination + TileA::BYTES, tile.n, k, filled, tile.group, CachePolicy(is_read_once));
            else if (CLUSTER_M == 1 || tile.shares_b)
                b.load(destination + TileA::BYTES, tile.n, k, filled, tile.group);
            else
                of_b.load_alone(destination + TileA::BYTES, tile.n, k, filled, tile.group);
            a.load(destination, tile.m, k, filled, tile.batch_index);
        }
    };
    bool more = schedule.next(tile);
    if (!Schedule::READS_MEMORY) wait_for_previous_kernel();
    for (; more; more = schedule.next(tile)) {
        if (tile.is_slice)
            load_with(SliceB{tensors.b, TileIterator::rank_m(), sharing_b});
        else
            load_with(whole_b);
    }
    allow_next_kernel();
}

template <class Schedule, class Epilogue = fused::NoEpilogue>
KC_DEVICE void run(Schedule schedule, const Tensors& tensors, LaunchParams params = {}, const Epilogue& epilogue = {}) {
    using Warpgroup = Consumer<Schedule, Epilogue>;
    constexpr bool NEEDS_MORE_REGISTERS = CONSUMERS == 2 && Warpgroup::DATA_REGISTERS > 112;
    // An epilogue's inputs, if they are more than one 16-bit row, need all the registers that can be spared. The producer of
    // stacked or cut tiles can spare none, and any other only by loading whole tiles.
    constexpr int PRODUCER_REGISTERS =
        !SCALED && !W8A8 && HALVES == 1 && !STREAM_K && Epilogue::WORDS > 4 && !STAGED_BYTES && !PINGPONG ? 24 : 40;
    constexpr bool CLIPS = CLIPPED && !(NEEDS_MORE_REGISTERS && PRODUCER_REGISTERS == 24);
    KC_ASSERT(shared_base() % 1024 == 0 && SHARED_BYTES <= shared_bytes());
    const int warp = warp_id(), splits = params.usable_splits();
    const Ring ring{shared_base() + RING_OFFSET};
    const int steps = ceil_div(tensors.k, TILE_K);
    const Span k_tiles = Schedule::READS_MEMORY ? Span{0, steps} : own_steps(steps, splits);
    if (!Schedule::READS_MEMORY && warp == 3 && elect_one()) prefetch_weights<CLIPS>(schedule, k_tiles, tensors);
    if (warp == 0 && elect_one()) ring.init(TEAM_WARPS, SCALED ? WARP : 0);
    if (warp == 1 && elect_one()) {
        if constexpr (CLIPS)
            prefetch_descriptors(schedule, tensors);
        else
            tensors.b.prefetch_descriptor(), tensors.a.prefetch_descriptor();
        if (Epilogue::FIRST_IS_D) tensors.d.prefetch_descriptor();
    }
    if (warp == 2 && splits > 1 && lane_id() < TEAM_WARPS) reduction(splits).init(lane_id()), Mbarrier::publish_inits();
    if constexpr (W8A8)
        if (warp == 4 && elect_one()) TileScales().init();
    __syncthreads();
    if (BLOCKS > 1) cluster_sync_relaxed();
    if constexpr (Schedule::READS_MEMORY) {
        if (warp == 3 && elect_one()) prefetch_weights<CLIPS>(schedule, k_tiles, tensors);
        __syncwarp();
        wait_for_previous_kernel();
    }
    if constexpr (SLICED) schedule.plan_slices();

    if (warp >= 4 * CONSUMERS) {
        if constexpr (NEEDS_MORE_REGISTERS) shrink_registers<PRODUCER_REGISTERS>();
        if (warp == 4 * CONSUMERS && elect_one()) produce<CLIPS>(schedule, ring, k_tiles, tensors, params.lead);
        if (SCALED && warp == 4 * CONSUMERS + 1) {
            wait_for_previous_kernel();
            load_scales(schedule, ring, k_tiles, tensors.a_scales, tensors.b_scales, tensors.n);
        }
        if constexpr (W8A8)
            if (warp == 4 * CONSUMERS + 1) wait_for_previous_kernel(), TileScales().load(schedule, *tensors.row_scales);
        __syncwarp();
        if (splits > 1) cluster_sync_relaxed();  // the consumers' cluster barrier counts every thread
    } else {
        if constexpr (NEEDS_MORE_REGISTERS) grow_registers<(504 - PRODUCER_REGISTERS) / 2>();
        wait_for_previous_kernel();
        Warpgroup{schedule, ring, tensors, epilogue, warp, k_tiles.end - k_tiles.begin, splits}.run();
    }
    // A block's barriers must outlive its peers' last releases.
    if (BLOCKS > 1) cluster_sync_relaxed();
}

}  // namespace kc::gemm
