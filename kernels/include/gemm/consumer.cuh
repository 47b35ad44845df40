// The warpgroups that multiply: each tile's main loop, its epilogue and its store.
#pragma once
#include "../fused/epilogue.cuh"
#include "../stream_k_reduce.cuh"
#include "block_scaled.cuh"
#include "promoted_loop.cuh"
#include "schedule.cuh"
#include "tile_scales.cuh"

namespace kc::gemm {

// The registers in which an epilogue may hold its inputs during the main loop. FP8 and the largest tiles need them for their sums.
constexpr int HELD_WORDS = SWAP || SLABS * COLUMNS > (SCALED || PROMOTED ? 128 : 256) ? 0 : PINGPONG ? 32 : 48;

template <class... Arguments>
KC_DEVICE void main_loop(Arguments&&... arguments) {
    if constexpr (PROMOTED)
        multiply_promoted(arguments...);
    else
        multiply(arguments...);
}

// A warp's finished rows, converted, which wait in registers to be stored during the next tile's main loop. They go in
// two halves, so that neither has to wait for the store buffers.
struct DeferredStore {
    static constexpr int ACROSS = COLUMNS / Store::CHUNK, CHUNKS = SLABS * ACROSS;
    Store::Chunk chunks[CHUNKS];
    int row = 0, column = 0, batch_index = 0, m_end = 0;

    KC_DEVICE void keep(const float (&acc)[SLABS][COLUMNS / 2], int first_row, const Tile& tile) {
#pragma unroll
        for (int i = 0; i < CHUNKS; ++i) chunks[i] = Store::Chunk(acc[i / ACROSS] + i % ACROSS * Store::CHUNK / 2);
        row = first_row, column = tile.n, batch_index = tile.batch_index, m_end = tile.m_end;
    }

    KC_DEVICE void store_half(Store& store, int half) const {
#pragma unroll
        for (int i = half * CHUNKS / 2; i < (half + 1) * CHUNKS / 2; ++i) {
            const int slab_row = row + i / ACROSS * WGMMA_ROWS;
            if (slab_row < m_end) store(chunks[i], slab_row, column + i % ACROSS * Store::CHUNK, batch_index);
        }
    }
};

template <class Schedule, class Epilogue>
struct Consumer {
    // Whether deferring the store pays, and there are registers for it.
    static constexpr bool DEFERS = is_same<Epilogue, fused::NoEpilogue> && !SCALED && sizeof(Output) == 2 && !SWAP && !PINGPONG &&
                                   !Schedule::TILES_OVERLAP && CONSUMERS == 2 && SLABS * COLUMNS > 128 && SLABS * COLUMNS <= 256;
    static constexpr int DATA_REGISTERS =
        SLABS * COLUMNS / 2 + (SCALED ? COLUMNS / 2 : 0) + (DEFERS || PROMOTED ? SLABS * COLUMNS / 4 : 0) +
        (Epilogue::WORDS ? HELD_WORDS : 0);

    Schedule schedule;
    Ring ring;
    const Tensors& tensors;
    const Epilogue& epilogue;
    const int warp;
    int k_tiles;
    const int splits;
    Store store{tensors.d, shared_base() + STORE_OFFSET + warp * Store::BYTES_PER_WARP};
    DeferredStore deferred;
    TileScales tile_scales;
    Tile next_tile;
    bool more = false, has_begun = false;

    KC_DEVICE void run() {
        fetch_next_tile();
        if (warp >= 4) skip_other_consumers_tile();
        while (more && !next_tile.is_slice) compute<COLUMNS, DEFERS>(), skip_other_consumers_tile();
        if constexpr (DEFERS) deferred.store_half(store, 0), deferred.store_half(store, 1);
        if constexpr (SLICED)
            while (more) compute<SLICE, false>();
        if constexpr (STREAM_K) {
            while (schedule.next(next_tile)) {
                k_tiles = schedule.piece.steps.end - schedule.piece.steps.begin;
                compute<COLUMNS, false, true>();
            }
        }
        store.drain();
    }

    KC_DEVICE void fetch_next_tile() {
        if constexpr (STREAM_K)
            more = schedule.next_whole(next_tile);
        else
            more = schedule.next(next_tile);
    }

    // With PINGPONG, every second tile belongs to the other consumer.
    KC_DEVICE void skip_other_consumers_tile() {
        if (PINGPONG && more) ring.skip(k_tiles), tile_scales.skip(), fetch_next_tile();
    }

    template <int WIDTH, bool DEFER_STORE, bool IS_PIECE = false>
    KC_DEVICE void compute() {
        const Tile tile = next_tile;
        const PingPongBarrier barrier{warp / 4};
        const int first_row = PINGPONG ? 0 : warp / 4 * SLABS * WGMMA_ROWS;
        const int row = (SWAP ? tile.n : tile.m) + first_row + warp % 4 * 16, column = SWAP ? tile.m : tile.n;
        const u32 staging = shared_base() + STAGING_OFFSET + warp * STAGED_BYTES;
        auto epilogue_tile = epilogue.template tile<SWAP, SLABS, WIDTH, HELD_WORDS, STAGED_BYTES>(row, column, tile.batch_index, staging);
        // What need not wait for the sums is done while the tensor cores are busy: with the other team's tile, or this one.
        const auto prepare = [&] { if constexpr (!IS_PIECE) epilogue_tile.prefetch(), fetch_next_tile(); };
        Sum acc[SLABS][WIDTH / 2];
        if constexpr (IS_PIECE && !SCALED) {  // left unset, they would seem to live on beside the totals
#pragma unroll
            for (int i = 0; i < SLABS * WIDTH / 2; ++i) acc[i / (WIDTH / 2)][i % (WIDTH / 2)] = 0;
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab) fence_registers(acc[slab]);
        }
        if constexpr (SCALED) {
            multiply_scaled(acc, ring, k_tiles, first_row, prepare);
        } else if constexpr (PINGPONG) {
            prepare();
            if (barrier.me == 1 || has_begun) barrier.wait();
            has_begun = true;
            main_loop(acc, ring, k_tiles, first_row, [] {}, [] {}, [&] { if (more) barrier.pass(); });
        } else {
            const auto store_deferred = [&](int half) { if constexpr (DEFER_STORE) deferred.store_half(store, half); };
            main_loop(acc, ring, k_tiles, first_row, [&] { store_deferred(0), prepare(); }, [&] { store_deferred(1); }, [] {});
        }
        if constexpr (W8A8 && DEFER_STORE) deferred = {};  // it is stored, and the compiler must see that its registers are free
        if constexpr (WIDTH == COLUMNS) {
            if (splits > 1) {
                cluster_sync_relaxed();
                more = false;
                if (!reduction(splits).reduce(acc, cluster_rank(), 0, warp)) return;
            }
        }
        if constexpr (IS_PIECE) {
            const u32 warp_of_cluster = blockIdx.x % BLOCKS * TEAM_WARPS + warp;
            if (!reduce_pieces(acc, schedule.plan, schedule.piece, warp_of_cluster, BLOCKS * TEAM_WARPS)) return tile_scales.discard();
            epilogue_tile.prefetch();
        }
        const auto finish = [&](auto& values) {
            if constexpr (DEFER_STORE)
                deferred.keep(values, row, tile);
            else
                write(values, epilogue_tile, row, column, tile);
        };
        if constexpr (W8A8) {
            float values[SLABS][WIDTH / 2];
            tile_scales.apply(acc, values, first_row + warp % 4 * 16), finish(values);
        } else {
            finish(acc);
        }
    }

    template <int COUNT, class EpilogueTile>
    KC_DEVICE void write(float (&acc)[SLABS][COUNT], EpilogueTile& epilogue_tile, int row, int column, const Tile& tile) {
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab, row += WGMMA_ROWS) {
            if ((SWAP ? column : row) >= tile.m_end) break;
            if (Schedule::TILES_OVERLAP && (SWAP ? column + 2 * COUNT : row + 16) > tile.m_end) {
                epilogue_tile.apply(acc[slab], slab, 0, 2 * COUNT);
                store_clipped<Output, SWAP>(acc[slab], row, column, tensors.d_data, tensors.d_stride, tile.m_end, tensors.n);
                continue;
            }
#pragma unroll
            for (int first = 0; first < 2 * COUNT / FOLD; first += Store::CHUNK) {
                epilogue_tile.apply(acc[slab], slab, first, first + Store::CHUNK);
                if (Epilogue::FIRST_IS_D) store_chunk(acc[slab] + first / 2, SWAP ? row / HALVES : row, column / FOLD + first, tile.batch_index);
            }
        }
    }

    KC_DEVICE void store_chunk(const float* acc, int row, int column, int batch_index) {
        // Half of a weight may be any number of rows, and TMA can store only rows of whole vectors.
        if constexpr (FOLD == 2) {
            if (const auto& d = epilogue.out0; (epilogue.n | d.stride | d.batch_stride) % 8 != 0)
                return d.template store_strip<Store::CHUNK>(epilogue.coord(row, column, batch_index), acc);
        }
        store(Store::Chunk(acc), row, column, batch_index);
    }
};

}  // namespace kc::gemm
