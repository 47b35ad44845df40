// The warpgroups that multiply: each tile's main loop, its epilogue and its store.
#pragma once
#include "../fused/epilogue.cuh"
#include "block_scaled.cuh"
#include "main_loop.cuh"
#include "schedule.cuh"

namespace kc::gemm {

// The registers in which an epilogue may hold its inputs during the main loop. FP8 needs them for its sums.
constexpr int HELD_WORDS = SWAP || (SCALED && SLABS * COLUMNS > 128) ? 0 : PINGPONG ? 32 : 48;

// A warp's finished rows, converted, which wait in registers to be stored during the next tile's main loop. They go in
// two halves, so that neither has to wait for the store buffers.
struct Backlog {
    static constexpr int ACROSS = COLUMNS / Store::CHUNK, CHUNKS = SLABS * ACROSS;
    Store::Chunk chunks[CHUNKS];
    int row = 0, column = 0, layer = 0, m_end = 0;

    KC_DEVICE void keep(const float (&acc)[SLABS][COLUMNS / 2], int first_row, const Tile& tile) {
#pragma unroll
        for (int i = 0; i < CHUNKS; ++i) chunks[i] = Store::Chunk(acc[i / ACROSS] + i % ACROSS * Store::CHUNK / 2);
        row = first_row, column = tile.n, layer = tile.layer, m_end = tile.m_end;
    }

    KC_DEVICE void store_half(Store& store, int half) const {
#pragma unroll
        for (int i = half * CHUNKS / 2; i < (half + 1) * CHUNKS / 2; ++i) {
            const int slab_row = row + i / ACROSS * WGMMA_ROWS;
            if (slab_row < m_end) store(chunks[i], slab_row, column + i % ACROSS * Store::CHUNK, layer);
        }
    }
};

template <class Schedule, class Finish>
struct Consumer {
    // Whether a backlog is worth having, and has the registers.
    static constexpr bool DEFERS = is_same<Finish, fused::Nothing> && !SCALED && sizeof(Output) == 2 && !SWAP && !PINGPONG &&
                                   !Schedule::TILES_OVERLAP && CONSUMERS == 2 && SLABS * COLUMNS > 128;
    static constexpr int DATA_REGISTERS =
        SLABS * COLUMNS / 2 + (SCALED ? COLUMNS / 2 : 0) + (DEFERS ? SLABS * COLUMNS / 4 : Finish::WORDS ? HELD_WORDS : 0);

    Schedule schedule;
    Ring ring;
    const Tensors& tensors;
    const Finish& finish;
    const int warp, k_tiles, splits;
    Store store{tensors.d, shared_base() + STORE_OFFSET + warp * Store::BYTES_PER_WARP};
    Backlog backlog;
    Tile following;
    bool more = false, has_begun = false;

    KC_DEVICE void run() {
        look_ahead();
        if (warp >= 4) leave_one();
        while (more && !following.is_slice) compute<COLUMNS, DEFERS>(), leave_one();
        if constexpr (DEFERS) backlog.store_half(store, 0), backlog.store_half(store, 1);
        if constexpr (SLICED)
            while (more) compute<SLICE, false>();
        store.drain();
    }

    KC_DEVICE void look_ahead() { more = schedule.next(following); }

    // With PINGPONG, every other tile is the other team's.
    KC_DEVICE void leave_one() {
        if (PINGPONG && more) ring.skip(k_tiles), look_ahead();
    }

    template <int WIDTH, bool LATER>
    KC_DEVICE void compute() {
        const Tile tile = following;
        const Turns turns{warp / 4};
        const int first_row = PINGPONG ? 0 : warp / 4 * SLABS * WGMMA_ROWS;
        const int row = (SWAP ? tile.n : tile.m) + first_row + warp % 4 * 16, column = SWAP ? tile.m : tile.n;
        const u32 staging = shared_base() + STAGING_OFFSET + warp * STAGED_BYTES;
        auto finishing = finish.template tile<SWAP, SLABS, WIDTH, HELD_WORDS, STAGED_BYTES>(row, column, tile.layer, staging);
        // What need not wait for the sums is done while the tensor cores are busy: with the other team's tile, or this one.
        const auto prepare = [&] { finishing.prefetch(), look_ahead(); };
        float acc[SLABS][WIDTH / 2];
        if constexpr (SCALED) {
            multiply_scaled(acc, ring, k_tiles, first_row, prepare);
        } else if constexpr (PINGPONG) {
            prepare();
            if (turns.me == 1 || has_begun) turns.wait();
            has_begun = true;
            multiply(acc, ring, k_tiles, first_row, [] {}, [] {}, [&] { if (more) turns.pass(); });
        } else {
            const auto catch_up = [&](int half) { if constexpr (LATER) backlog.store_half(store, half); };
            multiply(acc, ring, k_tiles, first_row, [&] { catch_up(0), prepare(); }, [&] { catch_up(1); }, [] {});
        }
        if constexpr (WIDTH == COLUMNS) {
            if (splits > 1) {
                cluster_meet();
                more = false;
                if (!reduction(splits).reduce(acc, cluster_rank(), 0, warp)) return;
            }
        }
        if constexpr (LATER)
            backlog.keep(acc, row, tile);
        else
            write(acc, finishing, row, column, tile);
    }

    template <int COUNT, class Finishing>
    KC_DEVICE void write(float (&acc)[SLABS][COUNT], Finishing& finishing, int row, int column, const Tile& tile) {
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab, row += WGMMA_ROWS) {
            if ((SWAP ? column : row) >= tile.m_end) break;
            if (Schedule::TILES_OVERLAP && (SWAP ? column + 2 * COUNT : row + 16) > tile.m_end) {
                finishing.apply(acc[slab], slab, 0, 2 * COUNT);
                store_clipped<Output, SWAP>(acc[slab], row, column, tensors.d_data, tensors.d_stride, tile.m_end, tensors.n);
                continue;
            }
#pragma unroll
            for (int first = 0; first < 2 * COUNT; first += Store::CHUNK) {
                finishing.apply(acc[slab], slab, first, first + Store::CHUNK);
                if (Finish::FIRST_IS_D) store(Store::Chunk(acc[slab] + first / 2), row, column + first, tile.layer);
            }
        }
    }
};

}  // namespace kc::gemm
