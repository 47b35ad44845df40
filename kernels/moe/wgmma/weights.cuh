// The warp that takes a block's work and loads its weights. It never waits for the first GEMM, so the ring fills with the
// second's weights meanwhile.
#pragma once
#include "block.cuh"
#include "pdl.cuh"
#include "sm90/bulk.cuh"

namespace kc::moe {

// Work is numbered through the first GEMM and then through the second. Without a sort, each slot is a row tile.
struct Scheduler {
    const Layer& layer;
    int row_tiles;
    int own_expert = -1;  // without a sort, that of the lane's slot

    KC_DEVICE explicit Scheduler(const Layer& layer) : layer(layer) {
        if (layer.sorted.slots) {
            row_tiles = *layer.sorted.tile_count;
        } else {
            if (lane_id() < layer.routing.slots) own_expert = layer.routing.expert_of(lane_id());
            row_tiles = __popc(__ballot_sync(~0u, own_expert >= 0));
        }
    }

    KC_DEVICE Work operator[](u32 index) const {
        const u32 of_up = row_tiles * spans_along(layer, false);
        const bool is_down = index >= of_up;
        if (is_down) index -= of_up;
        const int row_tile = index / spans_along(layer, is_down);
        if (row_tile >= row_tiles) return {};
        if (layer.sorted.slots) return work_of(layer, is_down, index, layer.sorted.tiles[row_tile]);
        const int earlier = __popc(__ballot_sync(~0u, own_expert >= 0) & ((1u << lane_id()) - 1));
        const int slot = __ffs(__ballot_sync(~0u, own_expert >= 0 && earlier == row_tile)) - 1;
        Work work = work_of(layer, is_down, index, {__shfl_sync(~0u, own_expert, slot), slot, 1, row_tile});
        work.counter = slot;
        return work;
    }
};

// A tensor map sees weights as [expert, 8 outputs, gate or up, row, K], which puts a gate 8 rows before its up.
KC_DEVICE void load_weights(const Layer& layer, const Work& work, const TensorMap& map, Ring& ring) {
    const Gemm& gemm = gemm_of(layer, work);
    const int k_tiles = ceil_div(gemm.k, TILE_K);
    const CachePolicy policy(work.needed == spans_along(layer, false));  // which means that the expert has one row tile
    for (int tile = work.first; tile < work.end; ++tile) {
        const u32 bytes = block_bytes(gemm.packing);
        const u8* panels[PANELS];
#pragma unroll
        for (int i = 0; i < PANELS; ++i) panels[i] = panel_of(gemm, work, tile, i);
#pragma unroll 1
        for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring.advance()) {
            const Mbarrier filled = ring.acquire(PACKED ? PANELS * bytes : WEIGHT_BYTES);
            const u32 destination = shared_base() + ring.offset() + X_BYTES;
            if constexpr (PACKED) {
#pragma unroll
                for (int i = 0; i < PANELS; ++i) load_bytes(destination + i * bytes, panels[i] + k_tile * bytes, bytes, filled, policy);
            } else {
                asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                             " [%0], [%1, {%2, 0, 0, %3, %4}], [%5], %6;"
                             ::"r"(destination), "l"(&map), "r"(k_tile * TILE_K), "r"(tile * work.columns() / 8), "r"(work.expert),
                               "r"(filled.address), "l"(policy.bits) : "memory");
            }
        }
    }
}

KC_DEVICE void schedule(const Layer& layer, const SharedMemory& shared, Counters counters, const TensorMap& w1, const TensorMap& w2) {
    // If the launch before this one only quantises the tokens, all that this warp reads was ready before that began.
    if (!FP8 || layer.sorted.slots) wait_for_previous_kernel();
    u32 taken = lane_id() == 0 ? counters.take() : 0;
    const Scheduler scheduler(layer);
    Ring ring = shared.ring();
    for (Queue queue = shared.queue();;) {
        const Work work = scheduler[__shfl_sync(~0u, taken, 0)];
        if (lane_id() == 0) shared.work(queue.stage) = work, queue.full(queue.stage).arrive();
        __syncwarp();
        if (work.count == 0) break;
        // Only the elected lane's ring moves, and the election always has the same winner.
        if (elect_one()) load_weights(layer, work, work.is_down ? w2 : w1, ring);
        __syncwarp();
        queue.advance();
        queue.acquire();
        if (lane_id() == 0) taken = counters.take();
    }
    allow_next_kernel();
}

}  // namespace kc::moe
