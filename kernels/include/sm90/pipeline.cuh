// A ring of shared-memory stages that one producer thread fills by TMA and consumer warps drain.
#pragma once
#include "../shared.cuh"
#include "tma.cuh"

namespace kc {

// Each thread keeps its own copy, which is its position in the ring. With multicast, all BLOCKS of the cluster write to
// each other's stages, so a stage is free only when the consumers of every block have released it.
template <int DEPTH, int BLOCKS = 1>
struct Pipeline {
    static constexpr int BYTES = 2 * DEPTH * Mbarrier::BYTES;
    u32 barriers;
    u32 stage = 0, parity = 0;

    // One thread calls this, and a block or cluster barrier must follow. `helpers` are other threads that fill each stage too.
    KC_DEVICE void init(int consumer_warps, int helpers = 0) const {
        for (int i = 0; i < DEPTH; ++i) full(i).init(1 + helpers), empty(i).init(consumer_warps * BLOCKS);
        Mbarrier::publish_inits();
    }

    // Producer: waits until the stage is free, and returns the barrier for loads of this many bytes to complete on.
    KC_DEVICE Mbarrier acquire(u32 bytes) const {
        empty(stage).wait(parity ^ 1);
        full(stage).arrive_expecting(bytes);
        return full(stage);
    }

    // Helper: waits until the stage is free, and returns the barrier to arrive on.
    KC_DEVICE Mbarrier acquire() const {
        empty(stage).wait(parity ^ 1);
        return full(stage);
    }

    // Consumer: waits until the stage is filled.
    KC_DEVICE void wait() const { full(stage).wait(parity); }
    KC_DEVICE bool is_filled() const { return full(stage).test(parity); }

    // Consumer: releases a stage that the whole warp has finished reading.
    KC_DEVICE void release(u32 used) const {
        if constexpr (BLOCKS == 1) {
            if (lane_id() == 0) empty(used).arrive();
        } else if (lane_id() < BLOCKS) {
            empty(used).arrive_at_peer(lane_id());
        }
    }

    KC_DEVICE void advance() {
        if (++stage == DEPTH) stage = 0, parity ^= 1;
    }

    // Moves past stages that another warpgroup consumes.
    KC_DEVICE void skip(u32 count) {
        parity ^= (stage + count) / DEPTH % 2;
        stage = (stage + count) % DEPTH;
    }

    KC_DEVICE Mbarrier full(u32 i) const { return {barriers + i * Mbarrier::BYTES}; }
    KC_DEVICE Mbarrier empty(u32 i) const { return {barriers + (DEPTH + i) * Mbarrier::BYTES}; }
};

struct Stages {
    u32 depth, bytes;
};

// A Pipeline whose stages' number and size are known only at run time.
template <int MOST>
struct SizedPipeline : Pipeline<MOST> {
    Stages stages;
    u32 first;  // the offset of the first stage in shared memory

    KC_DEVICE u32 offset() const { return first + this->stage * stages.bytes; }

    KC_DEVICE void advance() {
        if (++this->stage == stages.depth) this->stage = 0, this->parity ^= 1;
    }
};

// One operand's tile of ROWS rows of 128 bytes, which SHARERS blocks of the cluster all need. Each of them loads an
// equal slice and multicasts it. The tensor map's box is one slice.
template <int ROWS, int SHARERS>
struct SharedTile {
    static constexpr int SLICE = ROWS / SHARERS, BYTES = ROWS * 128;
    KC_STATIC_ASSERT(SLICE % 8 == 0, "a multicast slice must be whole groups of 8 rows");
    const TensorMap& map;
    int position;  // this block's, among the sharers
    u16 ranks;

    // `more` has an index if the tensor is a batch of matrices, and after that perhaps a CachePolicy.
    template <class... More>
    KC_DEVICE void load(u32 destination, int row, int column, Mbarrier done, More... more) const {
        if constexpr (SHARERS == 1)
            map.load(destination, row, column, done, more...);
        else
            map.multicast(destination + position * SLICE * 128, row + position * SLICE, column, done, ranks, more...);
    }

    // Loads the whole tile with no multicast, when the other blocks turn out not to need it.
    KC_DEVICE void load_alone(u32 destination, int row, int column, Mbarrier done, int batch_index) const {
#pragma unroll
        for (int i = 0; i < SHARERS; ++i) map.load(destination + i * SLICE * 128, row + i * SLICE, column, done, batch_index);
    }

    template <class... BatchIndex>
    KC_DEVICE void prefetch(int row, int column, BatchIndex... batch_index) const {
        map.prefetch(row + position * SLICE, column, batch_index...);
    }
};

// A SharedTile that is loaded in boxes of 64 rows. If TRANSPOSED, elements have 16 bits and the matrix's columns are dense.
template <int ROWS, int SHARERS, bool TRANSPOSED>
struct BoxedTile {
    static constexpr int BYTES = ROWS * 128;
    KC_STATIC_ASSERT(ROWS % 64 == 0, "the tile must be whole boxes of 64");
    SharedTile<64, SHARERS> box;

    template <class... More>
    KC_DEVICE void load(u32 destination, int row, int column, Mbarrier done, More... more) const {
        each_box(row, column, [&](int offset, int y, int x) { box.load(destination + offset, y, x, done, more...); });
    }

    KC_DEVICE void load_alone(u32 destination, int row, int column, Mbarrier done, int batch_index) const {
        each_box(row, column, [&](int offset, int y, int x) { box.load_alone(destination + offset, y, x, done, batch_index); });
    }

    KC_DEVICE void prefetch(int row, int column, int batch_index) const {
        each_box(row, column, [&](int, int y, int x) { box.prefetch(y, x, batch_index); });
    }

    template <class F>
    static KC_DEVICE void each_box(int row, int column, F f) {
#pragma unroll
        for (int first = 0; first < ROWS; first += 64) f(first * 128, TRANSPOSED ? column : row + first, TRANSPOSED ? row + first : column);
    }
};

// Two consumer warpgroups that work on alternate tiles take turns on the tensor cores, so that one's epilogue hides
// behind the other's main loop. The turns also keep each from waiting on a stage more than a whole ring ahead.
struct PingPongBarrier {
    int me;

    KC_DEVICE void wait() const { named_barrier_sync(1 + me, 256); }
    KC_DEVICE void pass() const { named_barrier_arrive(2 - me, 256); }
};

}  // namespace kc
