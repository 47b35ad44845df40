// The warps and the shared memory of a Hopper block.
#pragma once
#include "../output.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace kc::moe {

// The last warpgroup has a warp that takes work and loads its weights, and LOADERS warps that load its tokens.
constexpr int CONSUMERS = MATH_WARPS / 4, THREADS = (CONSUMERS + 1) * WARPGROUP, LOADERS = TILE_M >= 48 ? 3 : 1;

// A lane of a scheduler has 512 registers for one warp of each warpgroup of each resident block.
constexpr int LAUNCH_REGISTERS = 512 / (RESIDENT * (CONSUMERS + 1)) / 8 * 8, PRODUCER_REGISTERS = TILE_M > 128 ? 72 : TILE_M > 64 && CONSUMERS * RESIDENT < 4 ? 56 : 40;
constexpr int CONSUMER_REGISTERS = (LAUNCH_REGISTERS * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;
constexpr bool MOVES_REGISTERS = CONSUMERS * RESIDENT > 1;

// In FP8 a stage ends with a scale for each 8 rows of the weights, and then the tokens' scales for each chain.
constexpr int WEIGHT_BYTES = TILE_N * 128, WEIGHT_SCALES = X_BYTES + WEIGHT_BYTES, TOKEN_SCALES = WEIGHT_SCALES + 128;

using Ring = SizedPipeline<24>;
using Queue = Pipeline<2>;  // of work; a place is free once its tiles are written

// Shared memory has the stages, the staging, the queue's token tables and work, and the barriers.
struct SharedMemory {
    Stages stages;

    KC_DEVICE u32 staging() const { return shared_base() + stages.depth * stages.bytes; }
    KC_DEVICE TokenTable tokens(u32 place) const { return {staging() + STAGING_BYTES + place * TokenTable::BYTES}; }
    KC_DEVICE u32 work_address(u32 place) const { return tokens(2).address + place * sizeof(Work); }
    KC_DEVICE Work& work(u32 place) const { return *static_cast<Work*>(__cvta_shared_to_generic(work_address(place))); }
    KC_DEVICE Queue queue() const { return {work_address(2)}; }
    KC_DEVICE Ring ring() const { return {{queue().barriers + Queue::BYTES}, stages, 0}; }
    // This covers a table's plain stores. The first stage's barrier covers its copies.
    KC_DEVICE Mbarrier table_written(u32 place) const { return {ring().barriers + Ring::BYTES + place * Mbarrier::BYTES}; }
    KC_DEVICE u32 end() const { return table_written(2).address; }

    // Calls body(work, the queue at its place) for all the work that the block takes. Whole warps call it.
    template <class Body>
    KC_DEVICE void each_work(Body body) const {
        for (Queue places = queue();; places.advance()) {
            places.wait();
            const Work& next = work(places.stage);
            if (next.count == 0) return;
            body(next, places);
            __syncwarp();
            places.release(places.stage);
        }
    }
};

// The counters are the work that has been taken, and then each expert's finished work of the first GEMM.
struct Counters {
    u32* words;

    KC_DEVICE u32 take() const { return atomicAdd(words, 1); }

    // One thread calls this, after a barrier with all those that wrote.
    KC_DEVICE void finish(const Work& work) const {
        asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(words + 1 + work.counter) : "memory");
    }

    // Work is taken in order, so all that this waits for is in the hands of running blocks, ahead of any that waits.
    KC_DEVICE void wait(const Work& work) const {
        [[maybe_unused]] const i64 start = clock64();
        for (u32 finished = 0; finished != work.needed;) {
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(finished) : "l"(words + 1 + work.counter) : "memory");
            KC_ASSERT(clock64() - start < 4'000'000'000);
        }
    }
};

}  // namespace kc::moe
